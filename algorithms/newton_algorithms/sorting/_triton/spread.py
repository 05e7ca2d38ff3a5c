"""The default temperatures, which follow each list's spread."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from newton_losses._core.triton_kernel import kernel

from .. import _spread
from .blocks import tile_options
from .laplace_scans import read

_DEFAULT, _LEAST = tl.constexpr(_spread.DEFAULT_STEEPNESS), tl.constexpr(_spread.LEAST_STEEPNESS)
_LOG_QUARTILE_STEEPNESS, _SENTINEL = (
    tl.constexpr(_spread.LOG_QUARTILE_STEEPNESS),
    tl.constexpr(_spread.SENTINEL),
)
_POWER, _LEAST_VARIANCE = tl.constexpr(_spread.DEVIATION_POWER), tl.constexpr(_spread.LEAST_DEVIATION**2)


def mask_arguments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, int]:
    return (x.new_empty(0, dtype=torch.bool), 0) if mask is None else (mask.contiguous(), 1)


@triton.jit
def is_real(mask: tl.tuple, item: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return inside & (tl.load(mask[0] + item, inside & (mask[1] != 0), other=1) != 0)


@triton.jit
def _octaves(spread: tl.tensor) -> tl.tensor:
    return tl.floor(10 * tl.log2(spread) + 0.5) / 10


@triton.jit
def default_steepness(scores: tl.tensor, count: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Of a sorted list."""
    spread = read(scores, (3 * count - 1) // 4, True) - read(scores, count // 4, True)
    steepness = tl.exp2(-_octaves(spread) + _LOG_QUARTILE_STEEPNESS)
    return tl.where((steepness > _LEAST) & (steepness <= largest), steepness, _DEFAULT)


@kernel
def standardising_factors(
    scores: tl.tensor,
    n: tl.int32,
    masks: tl.tensor,
    has_mask: tl.int32,
    factors: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    counts, sums, squares = (
        tl.zeros((TILE,), tl.float64),
        tl.zeros((TILE,), tl.float64),
        tl.zeros((TILE,), tl.float64),
    )
    for first in range(0, n, TILE):
        i = first + tl.arange(0, TILE)
        x = read(scores + row * n, i, i < n)
        is_counted = is_real((masks + row * n, has_mask), i, i < n) & (tl.abs(x) < _SENTINEL)
        x = tl.where(is_counted, x, 0)
        counts, sums, squares = counts + is_counted.to(tl.float64), sums + x, squares + x * x
    count = tl.maximum(tl.sum(counts), 1)
    mean = tl.sum(sums) / count
    variance = tl.maximum(tl.sum(squares) / count - mean * mean, _LEAST_VARIANCE)
    tl.store(factors + row, tl.exp2(-_octaves(tl.sqrt(variance)) * _POWER))


def standardising_factor(x: Tensor, mask: Tensor | None, tile: int) -> Tensor:
    factors = x.new_empty(len(x), 1)
    with torch.cuda.device_of(x):
        standardising_factors[(len(x),)](
            x.detach().contiguous(), x.shape[1], *mask_arguments(x, mask), factors, **tile_options(tile)
        )
    return factors

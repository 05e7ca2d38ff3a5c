"""The spike guard in Triton. On a GPU its definition takes sixty launches, which is most of a small step."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_kernel import kernel
from .._scalars import TINY, Scalar, as_tensor
from .definition import USUAL_DEVIATIONS, WARM_UP, WINDOW, Guard, Screened, allowances

_WINDOW, _WARM_UP = tl.constexpr(WINDOW), tl.constexpr(WARM_UP)
_USUAL_DEVIATIONS, _TINY = tl.constexpr(USUAL_DEVIATIONS), tl.constexpr(TINY)
_LARGEST_HALF = tl.constexpr(torch.finfo(torch.float16).max)
_BLOCK = tl.constexpr(1024)
_MOST_PROGRAMS = 1024


@triton.jit
def _measure(x: tl.tensor, start: tl.tensor, stop: tl.tensor, stride: tl.tensor) -> tl.tuple:
    """The sum of squares and whether float16 would overflow, in the blocks at start, start + stride, …"""
    squares, beyond = tl.zeros((_BLOCK,), tl.float64), tl.zeros((_BLOCK,), tl.int1)
    for first in range(start, stop, stride):
        places = first + tl.arange(0, _BLOCK)
        block = tl.load(x + places, places < stop, other=0).to(tl.float64)
        squares, beyond = squares + block * block, beyond | (tl.abs(block) > _LARGEST_HALF)
    return tl.sum(squares), tl.max(beyond.to(tl.int32)) > 0


@triton.jit
def _copy(
    x: tl.tensor, out: tl.tensor, start: tl.tensor, stop: tl.tensor, stride: tl.tensor, factor: tl.tensor
) -> None:
    for first in range(start, stop, stride):
        places = first + tl.arange(0, _BLOCK)
        block = tl.load(x + places, places < stop, other=0).to(tl.float64) * factor
        tl.store(
            out + places, block if out.dtype.element_ty == tl.float64 else block.to(tl.float32), places < stop
        )


@triton.jit
def _ranks(x: tl.tensor) -> tl.tensor:
    """Each entry's place in a stable sort."""
    places = tl.arange(0, _WINDOW)
    tied_before = (x[None, :] == x[:, None]) & (places[None, :] < places[:, None])
    return tl.sum(((x[None, :] < x[:, None]) | tied_before).to(tl.int32), 1)


@triton.jit
def _median(x: tl.tensor, counted: tl.tensor) -> tl.tensor:
    is_middle = _ranks(tl.where(counted, x, math.inf)) == (tl.sum(counted.to(tl.int32)) - 1) // 2
    return tl.sum(tl.where(is_middle, x, 0))


@triton.jit
def _push(window: tl.tensor, out: tl.tensor, value: tl.tensor, usable: tl.tensor) -> None:
    places = tl.arange(0, _WINDOW)
    sources = places + usable.to(tl.int32)
    tl.store(out + places, tl.where(sources < _WINDOW, tl.load(window + sources, sources < _WINDOW), value))


@kernel
def partial_norms(x: tl.tensor, length: tl.int64, norms: tl.tensor) -> None:
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    tl.store(norms + program, tl.sqrt(_measure(x, program * _BLOCK, length, programs * _BLOCK)[0]))


@kernel
def spike_guard(
    rows: tl.tensor,
    count: tl.int64,
    outputs: tl.int64,
    parts: tl.tensor,
    length: tl.int64,
    unit_tensor: tl.tensor,
    unit_number: tl.float64,
    summed_loss: tl.tensor,
    sizes: tl.tensor,
    losses: tl.tensor,
    factor: tl.float64,
    concentration: tl.float64,
    blind: tl.int32,
    capped: tl.tensor,
    total_out: tl.tensor,
    loss_out: tl.tensor,
    finite_out: tl.tensor,
    usable_out: tl.tensor,
    sizes_out: tl.tensor,
    losses_out: tl.tensor,
) -> None:
    """Every program judges the batch, from `parts` that have the rows' norm. It then copies its share."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    unit, samples = tl.load(unit_tensor) * tl.full((), unit_number, tl.float64), count.to(tl.float64)
    norm = tl.sqrt(_measure(parts, 0, length, _BLOCK)[0]) * unit
    total, loss = norm * norm, tl.where(blind != 0, 0, tl.load(summed_loss) / samples)
    size, finite = tl.sqrt(total / samples), total < math.inf
    if program == 0:
        usable = finite & (total > 0) & (tl.abs(loss) < math.inf)
        tl.store(total_out, total)
        tl.store(loss_out, loss)
        tl.store(finite_out, finite)
        tl.store(usable_out, usable)
        _push(sizes, sizes_out, size, usable)
        _push(losses, losses_out, loss, usable)

    old_sizes, old_losses = tl.load(sizes + tl.arange(0, _WINDOW)), tl.load(losses + tl.arange(0, _WINDOW))
    seen, factor = tl.sum((old_sizes < math.inf).to(tl.int32)), tl.full((), factor, tl.float64)
    is_spike, calm_size = finite & (seen >= _WARM_UP) & (size > factor * tl.min(old_sizes)), size
    if is_spike:
        calm = 4 * _ranks(old_sizes) < seen
        centre, calm_size = _median(old_losses, calm), tl.max(tl.where(calm, old_sizes, 0))
        height = tl.minimum(tl.abs(centre), _median(tl.abs(old_losses - centre), calm) * _USUAL_DEVIATIONS)
        excess = tl.abs(loss - centre) / (height + tl.full((), _TINY, tl.float64))
        allowed = tl.maximum(tl.full((), concentration, tl.float64) * excess, factor)
        is_spike = (excess < math.inf) & (size > calm_size * allowed)
    if is_spike:
        bound = calm_size * tl.sqrt(samples) / unit
        for row in range(program, count, programs):
            squares, overflows = _measure(rows, row * outputs, (row + 1) * outputs, _BLOCK)
            is_long = (tl.sqrt(squares) > bound) & ((blind == 0) | overflows)
            shrink = tl.where(is_long, bound / tl.sqrt(squares), 1)
            _copy(rows, capped, row * outputs, (row + 1) * outputs, _BLOCK, shrink)
    else:
        _copy(rows, capped, program * _BLOCK, count * outputs, programs * _BLOCK, 1.0)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return as_tensor(1.0, device)


def screen(guard: Guard, rows: Tensor, unit: Scalar, summed_loss: Tensor | None, is_large: bool) -> Screened:
    """One program takes the whole batch, unless that `is_large`."""
    rows, length, one = rows.contiguous(), rows.numel(), _one(rows.device)
    programs = min(-(-length // (4 * _BLOCK.value)), _MOST_PROGRAMS) if is_large else 1
    windows = [as_tensor(window, rows.device) for window in guard]
    capped, after = torch.empty_like(rows), Guard(*map(torch.empty_like, windows))
    total, loss = torch.empty_like(one), torch.empty_like(one)
    finite, usable = (torch.empty_like(one, dtype=torch.bool) for _ in range(2))
    with torch.cuda.device_of(rows):
        parts = one.new_empty(programs) if is_large else rows
        if is_large:
            partial_norms[(programs,)](rows, length, parts)
        spike_guard[(programs,)](
            *(rows, *rows.shape, parts, parts.numel()),
            *((unit, 1.0) if isinstance(unit, Tensor) else (one, float(unit))),
            one if summed_loss is None else summed_loss,
            *(*windows, *allowances(*rows.shape), int(summed_loss is None)),
            *(capped, total, loss, finite, usable, *after),
        )
    return Screened(capped, total, loss, finite, usable, after)

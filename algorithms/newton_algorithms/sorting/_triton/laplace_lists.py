"""Laplace operations on any lists. One sort orders their scores: −inf, finite, +inf, and NaN or padding."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.triton_kernel import kernel

from .._methods import Laplace
from .._padding import masked
from .._rank_weights import RankWeights
from .blocks import tile_options
from .laplace_operations import (
    ROWS,
    expectation,
    log_top,
    open_rows,
    place_items,
    place_thresholds,
    rank,
    sort,
)
from .laplace_scans import read
from .launch import count_programs
from .spread import default_steepness, is_real, mask_arguments
from .sweeps import LOG_ZERO


@triton.jit
def _census(scores: tl.tensor, mask: tl.tuple, n: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """How many scores are −inf, how many finite, and how many real; and whether one of those is NaN."""
    lowest, finite = tl.zeros_like(tile), tl.zeros_like(tile)
    known, real = tl.zeros_like(tile), tl.zeros_like(tile)
    for first in range(0, n, tile.numel):
        i = first + tile
        x = tl.load(scores + i, i < n, other=math.nan)
        lowest += (x == -math.inf).to(tl.int32)
        finite += (tl.abs(x) < math.inf).to(tl.int32)
        known += (x == x).to(tl.int32)
        real += is_real(mask, i, i < n).to(tl.int32)
    return tl.sum(lowest), tl.sum(finite), tl.sum(real), tl.sum(real - known) > 0


@kernel
def laplace_operator(
    all_scores: tl.tensor,
    all_items: tl.tensor,
    workspace: tl.tensor,
    batch: tl.int64,
    n: tl.int32,
    masks: tl.tensor,
    has_mask: tl.int32,
    all_weights: tl.tensor,
    weights_stride: tl.int32,
    largest_steepness: tl.float64,
    follows_spread: tl.int32,
    cotangents: tl.tensor,
    results: tl.tensor,
    wants_gradient: tl.int32,
    OPERATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write each list's result, or its gradient. Weights go by sorted position."""
    program, tile, backward = tl.program_id(0).to(tl.int64), tl.arange(0, TILE), wants_gradient != 0
    rows = open_rows(workspace + program * n * ROWS, n)
    for row in range(program, batch, tl.num_programs(0)):
        start = row * n
        scores, items, mask = all_scores + start, all_items + start, (masks + start, has_mask)
        weights, cotangent, out = all_weights + row * weights_stride, cotangents + start, results + start
        lowest, count, length, unknown = _census(scores, mask, n, tile)
        count = tl.where(unknown, 0, count)
        for first in range(0, n, TILE):  # the items that are not sorted softly
            i = first + tile
            is_hard = (i < n) & ((i < lowest) | (i >= lowest + count))
            target, hard = tl.load(items + i, is_hard, other=0), tl.zeros((TILE,), tl.float64)
            real = is_real(mask, target, is_hard)
            if backward:
                if OPERATION == "sort":
                    hard = read(cotangent, i, real)
            elif OPERATION == "sort":
                target, real, hard = i.to(tl.int64), i < length, read(scores, i, is_hard & (i < length))
            elif OPERATION == "rank":
                hard = tl.where(real, i + 1, 0).to(tl.float64)
            else:
                hard = read(weights, i, real)
                if OPERATION == "log_top":
                    hard = tl.maximum(tl.log(hard), tl.full((), LOG_ZERO, tl.float64))
            tl.store(out + target, tl.where(unknown & real, math.nan, hard), is_hard)
        if count > 0:
            steepness = tl.full((), largest_steepness, tl.float64)
            if follows_spread != 0:
                steepness = default_steepness(scores + lowest, count, steepness)
            sorted_list = scores + lowest, items + lowest, count, steepness, tile
            place_items(sorted_list, rows)
            if OPERATION == "rank":
                rank(sorted_list, rows, lowest, cotangent, out, backward)
            elif OPERATION == "log_top":
                log_top(sorted_list, rows, weights + lowest, cotangent, out, backward)
            else:
                place_thresholds(sorted_list, rows)
                if OPERATION == "expectation":
                    expectation(sorted_list, rows, weights + lowest, cotangent, out, backward, False)
                elif backward:
                    expectation(sorted_list, rows, cotangent + lowest, cotangent, out, backward, True)
                else:
                    sort(sorted_list, rows, out + lowest)
            tl.debug_barrier()


def operate(
    method: Laplace, operation: str, x: Tensor, mask: Tensor | None, weigh: RankWeights | None, tile: int
) -> Linearised:
    mask = None if mask is None else mask.clone()  # the backward pass must see the same one
    (batch, n), x, masks = x.shape, x.detach(), mask_arguments(x, mask)
    scores, items = masked(x, mask, math.nan).contiguous().sort(dim=1, stable=True)
    weights, largest = scores, torch.finfo(x.dtype).max
    if weigh is not None and operation != "rank":
        ranks = torch.arange(1, n + 1, dtype=x.dtype, device=x.device)
        weights = weigh(ranks, n if mask is None else mask.sum(1, keepdim=True)).to(x.dtype)
    steepness = largest if method.follows_spread else min(1 / method.temperature, largest)
    options = weights, n * (weights.numel() > n), steepness, int(method.follows_spread)
    programs = count_programs(batch, 8 * ROWS.value * n, 4 * x.nbytes)

    def run(cotangent: Tensor, backward: int) -> Tensor:
        out, workspace = torch.empty_like(scores), x.new_empty(programs * ROWS.value * n, dtype=torch.float64)
        arguments = (
            scores,
            items,
            workspace,
            batch,
            n,
            *masks,
            *options,
            cotangent.contiguous(),
            out,
            backward,
        )
        with torch.cuda.device_of(x):
            laplace_operator[(programs,)](*arguments, operation, **tile_options(tile))
        return out

    return run(scores, 0), lambda cotangent: run(cotangent, 1)

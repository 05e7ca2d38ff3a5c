"""Sums of Laplace densities over a sorted list, and its thresholds. One program takes a list, tile by tile.

Points are items or thresholds. Their places rise, and are counted in temperatures from the lowest item, with
wide gaps cut short. All rows are float64 and lie in the program's workspace. A barrier ends each pass.
"""

import math

import triton
import triton.language as tl

from .._methods import _laplace

WIDE_GAP = tl.constexpr(_laplace.WIDE_GAP)


@triton.jit
def read(row: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(row + index, inside, other=0).to(tl.float64)


@triton.jit
def _last(x: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tile == tile.numel - 1, x, 0))


@triton.jit
def accumulate(amounts: tl.tensor, sums: tl.tensor, count: tl.tensor, tile: tl.tensor) -> None:
    carried = tl.zeros((), tl.float64)
    for first in range(0, count, tile.numel):
        i = first + tile
        total = carried + tl.cumsum(read(amounts, i, i < count), 0)
        tl.store(sums + i, total, i < count)
        carried = _last(total, tile)
    tl.debug_barrier()


@triton.jit
def _chain(decay: tl.tensor, total: tl.tensor, next_decay: tl.tensor, next_total: tl.tensor) -> tl.tuple:
    return decay * next_decay, total * next_decay + next_total


@triton.jit
def scan(places: tl.tensor, amounts: tl.tensor, sums: tl.tuple, count: tl.tensor, tile: tl.tensor) -> None:
    """At each point, Σ e^−distance · amount over the points at or below it, and over those at or above."""
    for DOWNWARD in tl.static_range(2):
        carried = tl.zeros((), tl.float64)
        for first in range(0, count, tile.numel):
            step = first + tile
            i, inside = count - 1 - step if DOWNWARD else step, step < count
            gap = read(places, i, inside) - read(places, i + (2 * DOWNWARD - 1), inside & (step > 0))
            decay, total = tl.associative_scan((tl.exp(-tl.abs(gap)), read(amounts, i, inside)), 0, _chain)
            total += decay * carried
            tl.store(sums[DOWNWARD] + i, total, inside)
            carried = _last(total, tile)
    tl.debug_barrier()


@triton.jit
def decayed(
    places: tl.tensor, sums: tl.tuple, count: tl.tensor, at: tl.tensor, under: tl.tensor, over: tl.tensor
) -> tl.tuple:
    """A `scan`'s sums as seen from `at`: of the points up to `under`, and of those from `over` on."""
    has_lower, has_upper = (under >= 0) & (under < count), (over >= 0) & (over < count)
    lower = read(sums[0], under, has_lower) * tl.exp(-tl.abs(at - read(places, under, has_lower)))
    return lower, read(sums[1], over, has_upper) * tl.exp(-tl.abs(at - read(places, over, has_upper)))


@triton.jit
def density(
    places: tl.tensor, sums: tl.tuple, count: tl.tensor, at: tl.tensor, under: tl.tensor, over: tl.tensor
) -> tl.tensor:
    lower, upper = decayed(places, sums, count, at, under, over)
    return (lower + upper) / 2


@triton.jit
def soft_count(masses: tl.tuple, i: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """S(uᵢ), from the `scan` of ones."""
    return i.to(tl.float64) + (1 + read(masses[1], i, inside) - read(masses[0], i, inside)) / 2


@triton.jit
def threshold(places: tl.tensor, masses: tl.tuple, count: tl.tensor, rank: tl.tensor) -> tl.tuple:
    """For ranks from 1 to count − 1: how many items lie under it, and its `middle`'s two items and offset."""
    below, stop, size = tl.zeros_like(rank), tl.zeros_like(rank) + count, count
    while size > 0:
        probe = (below + stop) // 2
        is_under = (below < stop) & (soft_count(masses, probe, below < stop) < rank.to(tl.float64))
        below, stop, size = tl.where(is_under, probe + 1, below), tl.where(is_under, stop, probe), size // 2
    between, excess = (below > 0) & (below < count), (rank - below).to(tl.float64)
    lower = tl.load(masses[0] + below - 1, below > 0, other=1)
    upper = tl.load(masses[1] + below, below < count, other=1)
    gap = tl.where(between, read(places, below, between) - read(places, below - 1, between), math.inf)
    root = tl.abs(excess) + tl.sqrt(excess * excess + lower * upper * tl.exp(-gap))
    offset = tl.log(tl.where(excess > 0, root, lower) / tl.where(excess < 0, root, upper))
    ends = below - (excess <= 0).to(tl.int32), below - (excess < 0).to(tl.int32)
    return below, ends, tl.where(excess == 0, offset / 2, offset)


@triton.jit
def middle(row: tl.tensor, ends: tl.tuple, origin: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """How far the middle of two items lies above `origin`."""
    return (read(row, ends[0], inside) - origin) / 2 + (read(row, ends[1], inside) - origin) / 2

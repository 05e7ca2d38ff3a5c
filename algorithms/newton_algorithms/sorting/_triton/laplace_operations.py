"""Each Laplace operation on one sorted list of finite scores, or under `backward` its gradient.

A list is its (scores, items, count, steepness, tile), and `rows` is the workspace. `cotangent` and `out` go
by item, except for sorted values.
"""

import math

import triton
import triton.language as tl

from .._methods import _softmax
from .elementary import log1p
from .laplace_scans import WIDE_GAP, accumulate, decayed, density, middle, read, scan, soft_count, threshold
from .sweeps import LOG_ZERO

ROWS = tl.constexpr(9)
_LARGEST_GAP, _LOG_2 = tl.constexpr(_softmax.LARGEST_GAP), tl.constexpr(math.log(2))


@triton.jit
def open_rows(own: tl.tensor, n: tl.tensor) -> tl.tuple:
    """The items' places, a `scan`'s amounts, two scans' sums, the thresholds' places, and two tallies."""
    return (
        own,
        own + n,
        (own + 2 * n, own + 3 * n),
        (own + 4 * n, own + 5 * n),
        own + 6 * n,
        (own + 7 * n, own + 8 * n),
    )


@triton.jit
def place_items(sorted_list: tl.tuple, rows: tl.tuple) -> None:
    """Find the items' places, and their masses: the `scan` of ones."""
    scores, _, count, steepness, tile = sorted_list
    places, amounts, masses, _, gaps, _ = rows
    for first in range(0, count, tile.numel):
        i = first + tile
        follows = (i > 0) & (i < count)
        gap = (read(scores, i, follows) - read(scores, i - 1, follows)) * steepness
        tl.store(gaps + i, tl.minimum(gap, WIDE_GAP), i < count)
        tl.store(amounts + i, 1, i < count)
    tl.debug_barrier()
    accumulate(gaps, places, count, tile)
    scan(places, amounts, masses, count, tile)


@triton.jit
def place_thresholds(sorted_list: tl.tuple, rows: tl.tuple) -> None:
    """Also tallies the items under each threshold, and the thresholds under each item."""
    _, _, count, _, tile = sorted_list
    places, _, masses, _, thresholds, tallies = rows
    for first in range(0, count, tile.numel):
        i = first + tile
        below, ends, offset = threshold(places, masses, count, i + 1)
        tl.store(thresholds + i, middle(places, ends, 0, i < count - 1) + offset, i < count - 1)
        tl.store(tallies[0] + i, below, i < count - 1)
        tl.store(
            tallies[1] + i, tl.minimum(soft_count(masses, i, i < count).to(tl.int32), count - 1), i < count
        )
    tl.debug_barrier()


@triton.jit
def _by_item(row: tl.tensor, items: tl.tensor, i: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return row + tl.load(items + i, inside, other=0)


@triton.jit
def _scan_cotangent(sorted_list: tl.tuple, rows: tl.tuple, cotangent: tl.tensor) -> None:
    _, items, count, _, tile = sorted_list
    places, amounts, _, sums, _, _ = rows
    for first in range(0, count, tile.numel):
        i = first + tile
        tl.store(amounts + i, read(_by_item(cotangent, items, i, i < count), 0, i < count), i < count)
    tl.debug_barrier()
    scan(places, amounts, sums, count, tile)


@triton.jit
def rank(
    sorted_list: tl.tuple,
    rows: tl.tuple,
    lowest: tl.tensor,
    cotangent: tl.tensor,
    out: tl.tensor,
    backward: tl.tensor,
) -> None:
    """The gradient is Σⱼ F′(uᵢ − uⱼ)·(cᵢ − cⱼ)."""
    _, items, count, steepness, tile = sorted_list
    places, amounts, masses, sums, _, _ = rows
    if backward:
        _scan_cotangent(sorted_list, rows, cotangent)
    for first in range(0, count, tile.numel):
        i = first + tile
        result = soft_count(masses, i, i < count) + (lowest.to(tl.float64) + 0.5)
        if backward:
            place = read(places, i, i < count)
            own = read(amounts, i, i < count) * density(places, masses, count, place, i - 1, i + 1)
            result = (own - density(places, sums, count, place, i - 1, i + 1)) * steepness
        tl.store(_by_item(out, items, i, i < count), result, i < count)


@triton.jit
def expectation(
    sorted_list: tl.tuple,
    rows: tl.tuple,
    weights: tl.tensor,
    cotangent: tl.tensor,
    out: tl.tensor,
    backward: tl.tensor,
    OF_SORT: tl.constexpr,
) -> None:
    """The gradient is Σᵣ stepᵣ·F′(uᵢ − bᵣ)·(cᵢ − c̄ᵣ), where c̄ᵣ is the mean of c under bᵣ's density.

    `OF_SORT`, it is that of weightsᵀPx: the expectation, plus its gradient for the cotangent x.
    """
    _, items, count, steepness, tile = sorted_list
    places, amounts, masses, sums, thresholds, tallies = rows
    if backward:
        if OF_SORT:
            scan(places, places, sums, count, tile)
        else:
            _scan_cotangent(sorted_list, rows, cotangent)
        for first in range(0, count - 1, tile.numel):
            r = first + tile
            inner = r < count - 1
            at, below = read(thresholds, r, inner), read(tallies[0], r, inner).to(tl.int32)
            mean = density(places, sums, count, at, below - 1, below)
            mean /= density(places, masses, count, at, below - 1, below)
            tl.store(amounts + r, (read(weights, r + 1, inner) - read(weights, r, inner)) * mean, inner)
        tl.debug_barrier()
        scan(thresholds, amounts, masses, count - 1, tile)
    for first in range(0, count - 1, tile.numel):
        r = first + tile
        inner = r < count - 1
        tl.store(amounts + r, read(weights, r + 1, inner) - read(weights, r, inner), inner)
    tl.debug_barrier()
    scan(thresholds, amounts, sums, count - 1, tile)
    for first in range(0, count, tile.numel):
        i = first + tile
        place, passed = read(places, i, i < count), read(tallies[1], i, i < count).to(tl.int32)
        lower, upper = decayed(thresholds, sums, count - 1, place, passed - 1, passed)
        result = read(weights, passed, i < count) + (upper - lower) / 2
        if backward:
            own = place if OF_SORT else read(_by_item(cotangent, items, i, i < count), 0, i < count)
            gradient = own * (lower + upper) / 2 - density(
                thresholds, masses, count - 1, place, passed - 1, passed
            )
            result = result + gradient if OF_SORT else gradient * steepness
        tl.store(_by_item(out, items, i, i < count), result, i < count)


@triton.jit
def _surplus(rows: tl.tuple, count: tl.tensor, r: tl.tensor) -> tl.tensor:
    """Σᵢ F(bᵣ − uᵢ)·uᵢ, less the sum of the lowest r + 1 places."""
    places, totals, _, sums, thresholds, tallies = rows
    inner = (r >= 0) & (r < count - 1)
    below = read(tallies[0], r, inner).to(tl.int32)
    lower, upper = decayed(places, sums, count, read(thresholds, r, inner), below - 1, below)
    return tl.where(
        inner, (read(totals, below - 1, below > 0) - read(totals, r, inner)) + (upper - lower) / 2, 0
    )


@triton.jit
def sort(sorted_list: tl.tuple, rows: tl.tuple, out: tl.tensor) -> None:
    scores, _, count, steepness, tile = sorted_list
    places, totals, _, sums, _, _ = rows
    accumulate(places, totals, count, tile)
    scan(places, places, sums, count, tile)
    for first in range(0, count, tile.numel):
        i = first + tile
        shift = _surplus(rows, count, i) - _surplus(rows, count, i - 1)
        tl.store(out + i, read(scores, i, i < count) + shift / steepness, i < count)


@triton.jit
def _log_membership(sorted_list: tl.tuple, ends: tl.tuple, offset: tl.tensor, i: tl.tensor) -> tl.tuple:
    """log F(uᵢ − b) with no gap cut short, and its slope."""
    scores, _, count, steepness, _ = sorted_list
    height = middle(scores, ends, read(scores, i, i < count), True) * steepness + offset
    tail = tl.exp(-tl.abs(height)) / 2
    logs = tl.where(
        height > 0, -tl.minimum(height, _LARGEST_GAP) - tl.full((), _LOG_2, tl.float64), log1p(-tail)
    )
    return logs, tl.where(height > 0, (height <= _LARGEST_GAP).to(tl.float64), tail / (1 - tail))


@triton.jit
def log_top(
    sorted_list: tl.tuple,
    rows: tl.tuple,
    weights: tl.tensor,
    cotangent: tl.tensor,
    out: tl.tensor,
    backward: tl.tensor,
) -> None:
    """For weights of 0 and 1. Each item moves the one threshold by its share of the density there."""
    _, items, count, steepness, tile = sorted_list
    places, _, masses, _, _, _ = rows
    outside, push = tl.zeros_like(count), tl.zeros((), tl.float64)
    for first in range(0, count, tile.numel):
        i = first + tile
        outside += tl.sum((tl.load(weights + i, i < count, other=1) == 0).to(tl.int32))
    if (outside > 0) & (outside < count):
        below, ends, offset = threshold(places, masses, count, outside)
        at = middle(places, ends, 0, True) + offset
        if backward:
            for first in range(0, count, tile.numel):
                i = first + tile
                own = read(_by_item(cotangent, items, i, i < count), 0, i < count)
                push += tl.sum(own * _log_membership(sorted_list, ends, offset, i)[1])
            push /= 2 * density(places, masses, count, at, below - 1, below)
        for first in range(0, count, tile.numel):
            i = first + tile
            result, slope = _log_membership(sorted_list, ends, offset, i)
            if backward:
                own = read(_by_item(cotangent, items, i, i < count), 0, i < count)
                result = (own * slope - push * tl.exp(-tl.abs(read(places, i, i < count) - at))) * steepness
            tl.store(_by_item(out, items, i, i < count), result, i < count)
    else:
        certain = tl.where((outside == 0) | backward, 0, tl.full((), LOG_ZERO, tl.float64))
        for first in range(0, count, tile.numel):
            i = first + tile
            tl.store(
                _by_item(out, items, i, i < count),
                certain,
                i < count,
            )

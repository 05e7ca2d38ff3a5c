"""What the Laplace kernels share. All of it is in float64.

Gap j lies between the sorted positions j − 1 and j, so j items are below it. Gaps 0 and `count` are the ends.
A list's numbers are the rows of one `workspace`, which is far cheaper to hand to a helper than many arrays.
"""

import math

import numpy as np

from newton_losses._core.launcher import borrowing, inline
from newton_losses._core.simd import Array, Vector
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import absolute, total, unguarded_exp
from newton_losses._core.simd.lanes import constant, lane, multiply_add, where

from .._methods._laplace import WIDE_GAP, Laplace
from .._methods._softmax import LARGEST_GAP
from .._spread import DEFAULT_STEEPNESS, LEAST_STEEPNESS, LOG_QUARTILE_STEEPNESS
from .workspace import vectors_for

# The rows that `measure` uses: the sorted scores, their gaps in temperatures, e^−gap, `decayed_sums` of 1.
VALUES, GAPS, DECAYS, LOWER, UPPER, MEASURED_ROWS = range(6)

_LEAST_DECAY = math.exp(-WIDE_GAP)

# A score, the offset from it in temperatures, 1/τ, and the distance to the nearest item.
Threshold = tuple[float, float, float, float]


def steepness_option(method: Laplace) -> float:
    """What `measure` takes."""
    return 0.0 if method.follows_spread else 1 / method.temperature


@inline
def flush(x: Vector) -> Vector:
    """Zero where `decay` would give that."""
    return where(x > _LEAST_DECAY, x, 0)


@inline
def decay(distances: Vector) -> Vector:
    """e^−distance, cut off long before it would become a slow subnormal number."""
    return where(distances < WIDE_GAP, unguarded_exp(0 - np.minimum(distances, WIDE_GAP)), 0)


@borrowing
def default_steepness(values: Array, count: int) -> float:
    """Of a list whose quartiles stand in their sorted places."""
    quartile_range = np.float64(values[count - 1 - count // 4]) - values[count // 4]
    steepness = np.exp2(LOG_QUARTILE_STEEPNESS - np.rint(10 * np.log2(quartile_range)) / 10)
    return steepness if LEAST_STEEPNESS < steepness < math.inf else DEFAULT_STEEPNESS


@borrowing
def measure(work: Array, count: int, steepness: float) -> float:
    """Fill in the rows that follow from `VALUES`. Returns 1/τ; pass 0 for the default."""
    values, gaps, decays, lower, upper = work[VALUES], work[GAPS], work[DECAYS], work[LOWER], work[UPPER]
    steepness = steepness if steepness else default_steepness(values, count)
    for q in range(count - 1):
        gaps[q + 1] = min((values[q + 1] - values[q]) * steepness, WIDE_GAP)
    gaps[0] = gaps[count] = WIDE_GAP
    for v in range(vectors_for(count + 1)):
        as_lanes(decays)[v] = unguarded_exp(0 - as_lanes(gaps)[v])
    decayed_sums(decays, count, None, None, lower, upper)
    return steepness


@borrowing
def decayed_sums(
    decays: Array, count: int, upward: Array | None, downward: Array | None, lower: Array, upper: Array
) -> None:
    """For each gap, Σ e^−distance · value over the items below it and above it, from the gap's own ends.

    None stands for values of 1.
    """
    below = above = lower[0] = upper[count] = 0.0
    for q in range(count):
        back = np.uintp(count - 1 - q)
        below = multiply_add(below, decays[q], 1.0 if upward is None else upward[q])
        above = multiply_add(above, decays[back + np.uintp(1)], 1.0 if downward is None else downward[back])
        lower[q + 1], upper[back] = below, above


@inline
def soft_count(work: Array, q: int) -> float:
    """How many items lie below the one at position q, which itself counts as half."""
    return q + (1 + work[UPPER, q] - work[LOWER, q + 1]) / 2


@borrowing
def locate(work: Array, count: int, rank: int, gap: int, steepness: float) -> tuple[int, Threshold]:
    """The first gap from `gap` on where the soft count reaches `rank`, and the threshold there."""
    while gap < count and soft_count(work, gap) < rank:
        gap += 1
    under, over = work[VALUES, max(gap - 1, 0)], work[VALUES, min(gap, count - 1)]
    lower, upper, excess = work[LOWER, gap], work[UPPER, gap], rank - gap
    root = abs(excess) + math.sqrt(excess * excess + lower * upper * work[DECAYS, gap])
    if rank == gap:
        anchor, offset = under / 2 + over / 2, math.log(lower / upper) / 2
    else:
        anchor, offset = (over, math.log(root / upper)) if rank > gap else (under, math.log(lower / root))
    found = anchor, offset, steepness, 0.0
    return gap, (anchor, offset, steepness, min(distance(work, under, found), distance(work, over, found)))


@inline
def margin(score: Vector, threshold: Threshold) -> Vector:
    """u − b, of one score or of lanes."""
    return np.minimum(
        np.maximum((score - threshold[0]) * threshold[2] - threshold[1], -LARGEST_GAP), LARGEST_GAP
    )


@inline
def distance(like: Array, score: float, threshold: Threshold) -> float:
    """|u − b|, rounded as lanes round it. Across a huge gap, the last bit is worth many temperatures."""
    return abs(lane(margin(constant(like, score), threshold), 0))


@inline
def share_of(scores: Vector, threshold: Threshold) -> Vector:
    """Each item's density at the threshold, over the nearest item's. Padding must be −∞.

    The threshold moves by the mean of the items' movements under these shares.
    """
    return where(scores > -math.inf, decay(absolute(margin(scores, threshold)) - threshold[3]), 0)


@borrowing
def share_threshold(scores: Array, count: int, threshold: Threshold, shares: Array) -> float:
    """Fill in a list's shares, and return their sum."""
    sums = constant(shares, 0)
    for v in range(vectors_for(count)):
        as_lanes(shares)[v] = share = share_of(as_lanes(scores)[v], threshold)
        sums += share
    return total(sums)

"""What the Laplace kernels share. All of it is in float64.

Gap j lies between the sorted positions j − 1 and j, so j items are below it. Gaps 0 and `count` are the ends.
"""

import math

import numpy as np

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import total, unguarded_exp
from newton_losses._core.simd.lanes import WIDTH, constant, zeros

from .._methods._laplace import WIDE_GAP, Laplace
from .._methods._softmax import LARGEST_GAP
from .._spread import DEFAULT_STEEPNESS, LEAST_STEEPNESS, LOG_QUARTILE_STEEPNESS

# A score, the offset from it in temperatures, 1/τ, and the distance to the nearest item.
Threshold = tuple[float, float, float, float]


def steepness_option(method: Laplace) -> float:
    """What `measure_gaps` takes."""
    return 0.0 if method.follows_spread else 1 / method.temperature


@inline
def scratch(n: int) -> Array:
    """Room for a number at each gap of n items, in whole vectors."""
    return zeros((n // WIDTH + 1) * WIDTH, 0.0)


@helper
def decay(distances: Array, count: int, decays: Array) -> float:
    """Write e^−distance for `count` entries of a `scratch`, which may be `decays`. Returns their sum."""
    vectors = (count + WIDTH - 1) // WIDTH
    for j in range(count, vectors * WIDTH):
        distances[j] = WIDE_GAP
    source, target = as_lanes(distances.reshape(-1, WIDTH)), as_lanes(decays.reshape(-1, WIDTH))
    sums = constant(decays, 0)
    for v in range(vectors):
        target[v] = unguarded_exp(0 - np.minimum(source[v], WIDE_GAP))
        sums += target[v]
    return total(sums)


@helper
def measure_gaps(values: Array, count: int, steepness: float, gaps: Array, decays: Array) -> float:
    """Fill in the gaps of sorted `values`, in temperatures. Returns 1/τ; pass 0 for the default."""
    if steepness == 0:
        quartile_range = values[count - 1 - count // 4] - values[count // 4]
        steepness = 2.0 ** (LOG_QUARTILE_STEEPNESS - np.rint(10 * np.log2(quartile_range)) / 10)
        steepness = steepness if LEAST_STEEPNESS < steepness < math.inf else DEFAULT_STEEPNESS
    for q in range(count - 1):
        gaps[q + 1] = min((values[q + 1] - values[q]) * steepness, WIDE_GAP)
    gaps[0] = gaps[count] = WIDE_GAP
    decay(gaps, count + 1, decays)
    return steepness


@helper
def decayed_sums(
    decays: Array, count: int, upward: Array, downward: Array, lower: Array, upper: Array
) -> None:
    """For each gap, Σ e^−distance · value over the items below it and above it, from the gap's own ends."""
    below = above = lower[0] = upper[count] = 0.0
    for q in range(count):
        back = np.uintp(count - 1 - q)
        below = below * decays[q] + upward[q]
        above = above * decays[back + np.uintp(1)] + downward[back]
        lower[q + 1], upper[back] = below, above


@inline
def gap_of_threshold(rank: int, gap: int, count: int, lower: Array, upper: Array) -> int:
    """The first gap from `gap` on at whose upper end the soft count reaches `rank`."""
    while gap < count and 2 * (rank - gap) > 1 + upper[gap] - lower[gap + 1]:
        gap += 1
    return gap


@inline
def larger_root(excess: int, product: float) -> float:
    """The larger of the masses on the two sides of a threshold, which differ by 2·excess."""
    return abs(excess) + math.sqrt(excess * excess + product)


@inline
def margin(score: float, threshold: Threshold) -> float:
    """u − b."""
    return min(max((score - threshold[0]) * threshold[2] - threshold[1], -LARGEST_GAP), LARGEST_GAP)


@inline
def locate(rank: int, gap: int, count: int, steepness: float, lists: Arrays) -> Threshold:
    """The threshold in this gap, given the sorted scores, their decays, and the masses below and above."""
    under, over = lists[0][max(gap - 1, 0)], lists[0][min(gap, count - 1)]
    lower, upper = lists[2][gap], lists[3][gap]
    root = larger_root(rank - gap, lower * upper * lists[1][gap])
    if rank == gap:
        anchor, offset = under / 2 + over / 2, math.log(lower / upper) / 2
    else:
        anchor, offset = (over, math.log(root / upper)) if rank > gap else (under, math.log(lower / root))
    found = anchor, offset, steepness, 0.0
    return anchor, offset, steepness, min(abs(margin(under, found)), abs(margin(over, found)))


@inline
def move_threshold(
    scores: Array, count: int, threshold: Threshold, push: float, shares: Array, gradient: Array
) -> None:
    """Hand the derivative by a threshold on to the items, by softmax(−|u − b|)."""
    for j in range(count):
        shares[j] = max(abs(margin(scores[j], threshold)) - threshold[3], 0.0)
    push /= decay(shares, count, shares)
    for j in range(count):
        gradient[j] += shares[j] * push

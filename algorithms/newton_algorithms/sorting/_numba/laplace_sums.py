"""One measured list's Laplace ranks and expectations, and their gradients, by sorted position."""

import numpy as np

from newton_losses._core.launcher import borrowing, inline
from newton_losses._core.simd import Array
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import absolute, sqrt
from newton_losses._core.simd.lanes import WIDTH, constant, where

from .laplace_scans import DECAYS, GAPS, LOWER, MEASURED_ROWS, UPPER, decayed_sums, soft_count
from .workspace import vectors_for

# More rows of the workspace: a result, its cotangent, the `decayed_sums` of that, and the gradient.
RESULT, PUSHES, LOWER_PUSH, UPPER_PUSH, GRADIENT, RANK_ROWS = range(MEASURED_ROWS, MEASURED_ROWS + 6)
# By rank: its weight, and for the threshold under it, the step of the weights, ½e^−distance to the item under
# it and to the item over it, and 1 over the sum of all items' densities. The last two rows are by gap.
WEIGHTS, STEPS, UNDER, OVER, PER_MASS, UPWARD, DOWNWARD, ALL_ROWS = range(RANK_ROWS, RANK_ROWS + 8)
# The rows of `places`: the gap of each threshold, and how many thresholds lie below each position.
GAP_OF, ROW_OF, PLACE_ROWS = range(3)


@borrowing
def ranks(work: Array, count: int, first: float) -> None:
    rank = 0.0
    for q in range(count):  # rounding must neither part ties nor swap neighbours
        rank = max(rank, first - 0.5 + soft_count(work, q) if work[GAPS, q] else 0.0)
        work[RESULT, q] = rank


@inline
def sum_pushes(work: Array, count: int) -> None:
    decayed_sums(work[DECAYS], count, work[PUSHES], work[PUSHES], work[LOWER_PUSH], work[UPPER_PUSH])


@borrowing
def rank_gradient(work: Array, count: int, steepness: float) -> None:
    sum_pushes(work, count)
    for q in range(count):
        below = (work[PUSHES, q] * work[LOWER, q] - work[LOWER_PUSH, q]) * work[DECAYS, q]
        above = (work[PUSHES, q] * work[UPPER, q + 1] - work[UPPER_PUSH, q + 1]) * work[DECAYS, q + 1]
        work[GRADIENT, q] = (below + above) * (steepness / 2)


@borrowing
def find_thresholds(work: Array, places: Array, count: int, first: int) -> None:
    """Those from rank `first` on. It takes no branch that depends on the scores."""
    gap_of, counted, gap = places[GAP_OF], 0.0, np.uintp(0)
    for r in range(count + 1):
        gap_of[r] = 0
    for q in range(count):
        counted = max(counted, soft_count(work, q))  # rounding must not swap tied items
        places[ROW_OF, q] = row = np.uintp(np.intp(counted))
        gap_of[row + np.uintp(1)] += np.uintp(1)
    for r in range(count + 1):
        gap += gap_of[r]
        gap_of[r] = gap
    for r in range(max(first // WIDTH * WIDTH, 0), count):
        gap = gap_of[r]
        work[UNDER, r], work[OVER, r] = work[LOWER, gap], work[UPPER, gap]
        work[PER_MASS, r], work[STEPS, r] = work[DECAYS, gap], r - np.intp(gap)
    under, over, per_mass = as_lanes(work[UNDER]), as_lanes(work[OVER]), as_lanes(work[PER_MASS])
    for v in range(first // WIDTH, vectors_for(count)):
        # Twice the masses on the two sides have this product, and differ by twice the excess.
        product, excess = under[v] * over[v] * per_mass[v], as_lanes(work[STEPS])[v]
        root = sqrt(excess * excess + product)
        larger = absolute(excess) + root
        lower, upper, square = np.maximum(under[v], 1), np.maximum(over[v], 1), larger * larger
        inverse = 1 / (larger * lower * upper * root)  # one division serves all three
        under[v] = where(excess > 0, product, square) * upper * (root * inverse / 2)
        over[v] = where(excess > 0, square, product) * lower * (root * inverse / 2)
        per_mass[v] = larger * lower * upper * inverse
    work[UNDER, 0] = work[OVER, 0] = work[UNDER, count] = work[OVER, count] = 0


@borrowing
def _spread_steps(work: Array, places: Array, count: int, first: int) -> None:
    """For each item, Σ ½e^−distance · step over the thresholds under it, and over those above it."""
    upward, downward = work[UPWARD], work[DOWNWARD]
    for v in range(vectors_for(count + 1)):
        as_lanes(upward)[v] = as_lanes(downward)[v] = constant(work, 0)
    for r in range(max(first, 0), count):
        upward[places[GAP_OF, r]] += work[STEPS, r] * work[OVER, r]
        downward[places[GAP_OF, r]] += work[STEPS, r] * work[UNDER, r]
    decayed_sums(work[DECAYS], count, upward, downward[1:], work[LOWER_PUSH], work[UPPER_PUSH])


@borrowing
def expectations(work: Array, places: Array, count: int) -> int:
    """wᵀP, for the `WEIGHTS`. Returns the first rank at which they change; lower thresholds do not matter."""
    weights, first = work[WEIGHTS], 1
    while first < count and weights[first] == weights[0]:
        first += 1
    find_thresholds(work, places, count, first)
    for r in range(first, count):
        work[STEPS, r] = weights[r] - weights[r - 1]
    _spread_steps(work, places, count, first)
    for q in range(count):
        lost, won = work[LOWER_PUSH, q + 1], work[UPPER_PUSH, q]
        work[RESULT, q], work[GRADIENT, q] = weights[places[ROW_OF, q]] + (won - lost), won + lost
    return first


@borrowing
def expectation_gradient(work: Array, places: Array, count: int, first: int, steepness: float) -> None:
    """It goes on from `expectations`, which left each result's slope by its own score in `GRADIENT`."""
    sum_pushes(work, count)
    for r in range(max(first, 0), count):  # each threshold moves by a mean of its items' movements
        gap = places[GAP_OF, r]
        push = work[UNDER, r] * work[LOWER_PUSH, gap] + work[OVER, r] * work[UPPER_PUSH, gap]
        work[STEPS, r] *= push * work[PER_MASS, r]
    _spread_steps(work, places, count, first)
    for q in range(count):
        moved = work[LOWER_PUSH, q + 1] + work[UPPER_PUSH, q]
        work[GRADIENT, q] = (work[PUSHES, q] * work[GRADIENT, q] - moved) * steepness

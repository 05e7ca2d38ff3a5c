"""The rows of NeuralSort and SoftSort, for all their kernels. Each lane holds another rank of one list.

Items stand in sorted order. The logit of position q in row r is minus the cost of the gaps between them.
"""

import math

import numpy as np

from newton_losses._core.launcher import borrowing, count_workers, inline
from newton_losses._core.simd import Array, Vector, Vectors
from newton_losses._core.simd.elementary import exp_of_minus, total
from newton_losses._core.simd.lanes import WIDTH, lane_numbers, where

from .._methods._softmax import LARGEST_GAP, Softmax


def plan(method: Softmax, x: Array, columns: int, extended: bool) -> tuple[int, tuple[float, float]]:
    workers = count_workers(len(x), x.size * max(x.shape[1], columns) * 0.004)
    return workers, (method.growth, 1 / method.temperature)


@borrowing
def sort_list(values: Array, count: int, steepness: float, order: Array, gaps: Array) -> None:
    """Find the stable order of the first `count` values, and the gaps between them in temperatures."""
    for j in range(count):
        value, lower = values[j], 0
        for k in range(count):
            lower += (values[k] < value) | ((values[k] == value) & (k < j))
        order[lower] = j
    for t in range(count - 1):
        gaps[t] = min((np.float64(values[order[t + 1]]) - values[order[t]]) * steepness, LARGEST_GAP)


@inline
def ranks_from(first: int, count: int, zero: Vector) -> tuple[Vector, Vector]:
    """The next ranks, with the last one repeated past the end; and which of them are new."""
    ranks = lane_numbers(zero) + first
    return np.minimum(ranks, count - 1), ranks < count


@inline
def gap_weights(ranks: Vector, t: int, growth: float) -> tuple[Vector, Vector]:
    """The weight of gap t for the positions above it, and for those below."""
    above = ranks <= t
    return where(above, 1 + growth * (t - ranks), 0), where(above, 0, 1 + growth * (ranks - (t + 1)))


@inline
def nonzero_span(gaps: Array, count: int, first: int, growth: float) -> tuple[int, int]:
    """The span of positions outside which the rows from `first` on underflow to zero."""
    if count <= 4 * WIDTH:  # not worth the search
        return 0, count
    start, stop, limit = first, min(first + WIDTH, count), -math.log(np.finfo(gaps.dtype).tiny) + 1
    cost, weight = 0.0, 1.0
    while start > 0 and cost < limit:
        start -= 1
        cost, weight = cost + weight * gaps[start], weight + growth
    cost, weight = 0.0, 1.0
    while stop < count and cost < limit:
        cost, weight = cost + weight * gaps[stop - 1], weight + growth
        stop += 1
    return start, stop


@borrowing
def softmax(
    gaps: Array, start: int, stop: int, ranks: Vector, growth: float, costs: Vectors, p: Vectors
) -> Vector:
    """Fill the costs and the probabilities of a span of positions. Returns the sum that normalised them."""
    start = max(start, 0)  # so that the compiler drops its test for negative indices
    costs[start] = cost = partition = ranks * 0
    for t in range(start, stop - 1):
        cost += gap_weights(ranks, t, growth)[0] * gaps[t]
        costs[t + 1] = cost
    cost = partition
    for t in range(stop - 2, start - 1, -1):
        cost += gap_weights(ranks, t, growth)[1] * gaps[np.uintp(t)]
        costs[np.uintp(t)] += cost
    for q in range(start, stop):
        p[q] = weight = exp_of_minus(costs[q])
        partition += weight
    inverse = 1 / partition
    for q in range(start, stop):
        p[q] *= inverse
    return partition


@borrowing
def add_by_gap(
    by_logit: Vectors, start: int, stop: int, ranks: Vector, new: Vector, growth: float, by_gap: Vectors
) -> None:
    """Add derivatives by the logits, as derivatives by the gaps."""
    below = above = ranks * 0
    for t in range(max(start, 0), stop - 1):
        u = max(start + stop - 2 - t, 0)
        below += where(new, by_logit[t], 0)
        above += where(new, by_logit[u + 1], 0)
        by_gap[t] -= gap_weights(ranks, t, growth)[1] * below
        by_gap[u] -= gap_weights(ranks, u, growth)[0] * above


@borrowing
def flush_to_items(by_gap: Vectors, count: int, items: Array, scale: float, gradient: Array) -> None:
    """Add derivatives by the gaps to the gradient of the items at their ends, and clear them."""
    before = 0.0
    for q in range(count):
        after = total(by_gap[q]) * scale  # the last position has no gap, and holds zero
        gradient[items[q]] += before - after
        by_gap[q], before = by_gap[count - 1], after

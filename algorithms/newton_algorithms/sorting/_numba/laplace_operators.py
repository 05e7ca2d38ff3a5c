"""Laplace ranks, expectations, sorted values and matrices. Given a cotangent, kernels write the gradient."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, inline, tasks_of
from newton_losses._core.simd import Array, Arrays, Vector
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import absolute, total
from newton_losses._core.simd.lanes import constant, where

from .._methods import Laplace
from .laplace_scans import GAPS, VALUES, decay, measure, steepness_option
from .laplace_sums import (
    ALL_ROWS,
    GAP_OF,
    GRADIENT,
    LOWER_PUSH,
    OVER,
    PER_MASS,
    PLACE_ROWS,
    PUSHES,
    RANK_ROWS,
    RESULT,
    ROW_OF,
    UNDER,
    UPPER_PUSH,
    WEIGHTS,
    expectation_gradient,
    expectations,
    find_thresholds,
    rank_gradient,
    ranks,
    sum_pushes,
)
from .lists import gather, scatter, vectors_for, workspace
from .order import argsort, fill_padding

Options = tuple[float]  # as `steepness_option`

# The rows of a matrix's second workspace, which are by item.
_POSITIONS, _HEIGHTS, _TAILS, _ROW, _SUMS, _MATRIX_ROWS = range(6)


@Kernel
def _ranks(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (x, orders, counts, weights, cotangent), (out,) = inputs, outputs
    work = workspace(RANK_ROWS, x.shape[1], 0.0)
    for i in tasks_of(worker, workers, len(x)):
        count = counts[i]
        gather(x, orders, i, count, work, VALUES)
        steepness = measure(work, count, options[0])
        if len(cotangent):
            gather(cotangent, orders, i, count, work, PUSHES)
            rank_gradient(work, count, steepness)
        else:
            ranks(work, count, np.float64(weights[min(i, len(weights) - 1), 0]))
        scatter(work, GRADIENT if len(cotangent) else RESULT, orders, i, count, out)


@Kernel
def _expectations(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (x, orders, counts, weights, cotangent), (out,), n = inputs, outputs, inputs[0].shape[1]
    work, places = workspace(ALL_ROWS, n, 0.0), workspace(PLACE_ROWS, n, np.uintp(0))
    for i in tasks_of(worker, workers, len(x)):
        count = counts[i]
        gather(x, orders, i, count, work, VALUES)
        for r in range(count):
            work[WEIGHTS, r] = weights[min(i, len(weights) - 1), r]
        steepness = measure(work, count, options[0])
        first = expectations(work, places, count)
        if len(cotangent):
            gather(cotangent, orders, i, count, work, PUSHES)
            expectation_gradient(work, places, count, first, steepness)
        scatter(work, GRADIENT if len(cotangent) else RESULT, orders, i, count, out)


@inline
def _push_heights(work: Array, count: int, unit: float) -> None:
    """Fill `PUSHES` with the scores less the lowest, with wide gaps cut short, so that they keep their digits."""
    height = -work[GAPS, 0]
    for q in range(count):
        height += work[GAPS, q]
        work[PUSHES, q] = height * unit


@borrowing
def _shifts(work: Array, places: Array, count: int) -> None:
    """(P − I)v for the `PUSHES` v."""
    find_thresholds(work, places, count, np.intp(1))
    sum_pushes(work, count)
    before = 0.0
    for r in range(count):
        gap = places[GAP_OF, r + 1]
        crossing = work[OVER, r + 1] * work[UPPER_PUSH, gap] - work[UNDER, r + 1] * work[LOWER_PUSH, gap]
        work[RESULT, r], work[GRADIENT, r], before = -work[PUSHES, r], crossing - before, crossing
    for q in range(count):
        work[RESULT, places[ROW_OF, q]] += work[PUSHES, q]
    for r in range(count):
        work[RESULT, r] += work[GRADIENT, r]


@Kernel
def _sorted(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    """With a cotangent w this is wᵀPx: an expectation, whose own cotangent is x."""
    (x, orders, counts, _, cotangent), (out,), n = inputs, outputs, inputs[0].shape[1]
    work, places = workspace(ALL_ROWS, n, 0.0), workspace(PLACE_ROWS, n, np.uintp(0))
    for i in tasks_of(worker, workers, len(x)):
        count = counts[i]
        gather(x, orders, i, count, work, VALUES)
        steepness = measure(work, count, options[0])
        _push_heights(work, count, 1 / steepness)
        if len(cotangent):
            for r in range(count):
                work[WEIGHTS, r] = cotangent[i, r]
            expectation_gradient(work, places, count, expectations(work, places, count), steepness)
            for q in range(count):
                out[i, orders[i, q]] = work[RESULT, q] + work[GRADIENT, q]
        else:
            _shifts(work, places, count)
            for r in range(count):
                out[i, r] = work[VALUES, r] + work[RESULT, r]


@inline
def _tails(work: Array, r: int, gap: int, positions: Vector, heights: Vector) -> Vector:
    """F(bᵣ − u) of some items, less 1 for those below the threshold."""
    is_below = positions < gap
    distances = where(is_below, work[PUSHES, max(gap - 1, 0)] - heights, heights - work[PUSHES, gap])
    return decay(absolute(distances)) * where(is_below, constant(work, -work[UNDER, r]), work[OVER, r])


@borrowing
def _matrix_row(work: Array, places: Array, count: int, r: int, by_item: Array) -> None:
    """Row r − 1 of P. `_TAILS` holds those of the threshold before."""
    before, gap, tails = np.intp(places[GAP_OF, r - 1]), np.intp(places[GAP_OF, r]), as_lanes(by_item[_TAILS])
    for v in range(vectors_for(count)):
        positions = as_lanes(by_item[_POSITIONS])[v]
        new = _tails(work, r, gap, positions, as_lanes(by_item[_HEIGHTS])[v])
        is_inside = (positions >= before) & (positions < gap)
        as_lanes(by_item[_ROW])[v], tails[v] = where(is_inside, constant(work, 1), 0) + (new - tails[v]), new


@borrowing
def _pull_threshold(work: Array, places: Array, count: int, r: int, by_item: Array) -> None:
    """Add to `_SUMS` the gradient, in temperatures, of the memberships above threshold r times `_ROW`."""
    tails, row, sums = as_lanes(by_item[_TAILS]), as_lanes(by_item[_ROW]), as_lanes(by_item[_SUMS])
    gap, pushes = np.intp(places[GAP_OF, r]), constant(work, 0)
    for v in range(vectors_for(count)):
        positions, heights = as_lanes(by_item[_POSITIONS])[v], as_lanes(by_item[_HEIGHTS])[v]
        tails[v] = absolute(_tails(work, r, gap, positions, heights))
        pushes += tails[v] * row[v]
    mean = total(pushes) * work[PER_MASS, r]
    for v in range(vectors_for(count)):
        sums[v] += tails[v] * (row[v] - mean)


@Kernel
def _matrices(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    """The rows of all lists' matrices stand one below the other."""
    (x, orders, counts, _, cotangent), (out,), n = inputs, outputs, inputs[0].shape[1]
    work, places = workspace(ALL_ROWS, n, 0.0), workspace(PLACE_ROWS, n, np.uintp(0))
    by_item = workspace(_MATRIX_ROWS, n, 0.0)
    for i in tasks_of(worker, workers, len(x)):
        count = counts[i]
        gather(x, orders, i, count, work, VALUES)
        steepness = measure(work, count, options[0])
        _push_heights(work, count, 1.0)
        find_thresholds(work, places, count, np.intp(1))
        for j in range(by_item.shape[1]):
            by_item[_TAILS, j] = by_item[_ROW, j] = by_item[_SUMS, j] = 0
        for q in range(count):
            by_item[_POSITIONS, orders[i, q]], by_item[_HEIGHTS, orders[i, q]] = q, work[PUSHES, q]
        if len(cotangent):
            for r in range(1, count):
                for j in range(count):
                    by_item[_ROW, j] = np.float64(cotangent[i * n + r, j]) - cotangent[i * n + r - 1, j]
                _pull_threshold(work, places, count, r, by_item)
            for j in range(count):
                out[i, j] = by_item[_SUMS, j] * steepness
        else:
            for r in range(count):
                _matrix_row(work, places, count, r + 1, by_item)
                for j in range(count):
                    out[i * n + r, j] = by_item[_ROW, j]


# Each with about how many nanoseconds it takes for an entry of its result.
_KERNELS = {
    "rank": (_ranks, 5),
    "expectation": (_expectations, 12),
    "sort": (_sorted, 12),
    "matrix": (_matrices, 1),
}


def operate(method: Laplace, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised:
    scores, counts, (batch, n) = as_array(x), count.numpy().ravel(), x.shape
    inputs = (
        scores,
        argsort(fill_padding(scores, counts)),
        counts,
        as_array(weights[0]) if weights else scores,
    )
    (kernel, nanoseconds), options = _KERNELS[operation], (steepness_option(method),)
    result = np.zeros((batch, n, n) if operation == "matrix" else (batch, n), scores.dtype)
    workers = count_workers(batch, result.size * nanoseconds / 1000)

    def pull_back(cotangent: Tensor) -> Tensor:
        gradient = np.zeros((batch, n), scores.dtype)
        kernel(workers, (*inputs, as_array(cotangent).reshape(-1, n)), options, (gradient,))
        return torch.from_numpy(gradient)

    kernel(workers, (*inputs, scores[:0]), options, (result.reshape(-1, n),))
    return torch.from_numpy(result), pull_back

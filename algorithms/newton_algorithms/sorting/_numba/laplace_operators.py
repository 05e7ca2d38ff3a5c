"""Laplace ranks, expectations, sorted values and matrices. Given a cotangent, kernels write the gradient."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, inline, tasks_of
from newton_losses._core.simd import Array, Arrays, Vector
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import total, unguarded_exp
from newton_losses._core.simd.lanes import constant, where

from .._methods import Laplace
from .laplace_scans import GAPS, VALUES, flush, measure, steepness_option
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
from .order import argsort, fill_padding
from .workspace import gather, scatter, vectors_for, workspace

Options = tuple[float]  # as `steepness_option`
Cut = tuple[int, float, float]  # a threshold's gap, and its factors for `_RISING` and `_FALLING`

# The rows of a matrix's second workspace, which are by item. With h the height above an anchor, `_RISING` is
# eʰ and `_FALLING` its inverse. So while thresholds stay in reach of it, an entry needs no exponential.
_POSITIONS, _HEIGHTS, _RISING, _FALLING, _TAILS, _ROW, _SUMS, _MATRIX_ROWS = range(8)
_REACH = 100.0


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
    """Fill `PUSHES` with the heights above the lowest score. Wide gaps are cut short, to keep the digits."""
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


@borrowing
def _anchor(by_item: Array, count: int, height: float) -> None:
    for v in range(vectors_for(count)):
        rising = unguarded_exp(
            np.minimum(np.maximum(as_lanes(by_item[_HEIGHTS])[v] - height, -3 * _REACH), 3 * _REACH)
        )
        as_lanes(by_item[_RISING])[v], as_lanes(by_item[_FALLING])[v] = rising, 1 / rising


@inline
def _tails(by_item: Array, v: int, cut: Cut) -> Vector:
    """The densities of a vector of items at a threshold."""
    rising, falling = as_lanes(by_item[_RISING])[v], as_lanes(by_item[_FALLING])[v]
    return flush(where(as_lanes(by_item[_POSITIONS])[v] < cut[0], rising * cut[1], falling * cut[2]))


@inline
def _matrix_row(by_item: Array, count: int, before: int, cut: Cut) -> None:
    """The row of P under a threshold. `_TAILS` holds F(b − u) at the one `before`, less 1 below it."""
    tails = as_lanes(by_item[_TAILS])
    for v in range(vectors_for(count)):
        positions, new = as_lanes(by_item[_POSITIONS])[v], _tails(by_item, v, cut)
        new, is_inside = where(positions < cut[0], 0 - new, new), (positions >= before) & (positions < cut[0])
        as_lanes(by_item[_ROW])[v], tails[v] = where(is_inside, 1 + (new - tails[v]), new - tails[v]), new


@inline
def _pull_threshold(by_item: Array, count: int, cut: Cut, per_mass: float) -> None:
    """Add to `_SUMS` the gradient, in temperatures, of the memberships above a threshold times `_ROW`."""
    tails, row, sums = as_lanes(by_item[_TAILS]), as_lanes(by_item[_ROW]), as_lanes(by_item[_SUMS])
    pushes = constant(by_item, 0)
    for v in range(vectors_for(count)):
        tails[v] = tail = _tails(by_item, v, cut)
        pushes += tail * row[v]
    mean = total(pushes) * per_mass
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
        anchor = -math.inf
        for r in range(count - (len(cotangent) > 0)):  # the threshold above row r
            gap = int(np.intp(places[GAP_OF, r + 1]))
            under, over = orders[i, max(gap - 1, 0)], orders[i, min(gap, count - 1)]
            if by_item[_HEIGHTS, over] > anchor + _REACH:
                anchor = by_item[_HEIGHTS, over]
                _anchor(by_item, count, anchor)
            cut = (
                gap,
                work[UNDER, r + 1] * by_item[_FALLING, under],
                work[OVER, r + 1] * by_item[_RISING, over],
            )
            if len(cotangent):
                below, above = cotangent[i * n + r], cotangent[i * n + r + 1]
                for j in range(count):
                    by_item[_ROW, j] = np.float64(above[j]) - below[j]
                _pull_threshold(by_item, count, cut, work[PER_MASS, r + 1])
            else:
                _matrix_row(by_item, count, np.intp(places[GAP_OF, r]), cut)
                row = out[i * n + r]
                for j in range(count):
                    row[j] = by_item[_ROW, j]
        for j in range(count if len(cotangent) else 0):
            out[i, j] = by_item[_SUMS, j] * steepness


# Each with about how many nanoseconds it takes for an item.
_KERNELS = {
    "rank": (_ranks, 5),
    "expectation": (_expectations, 12),
    "sort": (_sorted, 12),
    "matrix": (_matrices, 20),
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
    workers = count_workers(batch, (scores.size * nanoseconds + result.size / 2) / 1000)

    def pull_back(cotangent: Tensor) -> Tensor:
        gradient = np.zeros((batch, n), scores.dtype)
        kernel(workers, (*inputs, as_array(cotangent).reshape(-1, n)), options, (gradient,))
        return torch.from_numpy(gradient)

    kernel(workers, (*inputs, scores[:0]), options, (result.reshape(-1, n),))
    return torch.from_numpy(result), pull_back

"""Laplace ranks, expectations, sorted values and matrices. Given a cotangent, kernels write the gradient."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, count_workers, helper, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.lanes import zeros

from .._methods import Laplace
from .laplace_scans import (
    decayed_sums,
    gap_of_threshold,
    larger_root,
    measure_gaps,
    scratch,
    steepness_option,
)
from .launch import MATRIX, OPERATIONS, SORT
from .order import argsort, fill_padding

Options = tuple[int, float]  # the operation's code, and 1/τ or 0 for the default


@Kernel
def _ranks(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (x, orders, counts, weights, cotangent), (out,), n = inputs, outputs, inputs[0].shape[1]
    values, gaps, decays, ones = scratch(n), scratch(n), scratch(n), scratch(n)
    lower, upper, lower_push, upper_push = scratch(n), scratch(n), scratch(n), scratch(n)
    ones[:] = 1
    for i in tasks_of(worker, workers, len(x)):
        count, order, row = counts[i], orders[i], min(i, len(weights) - 1)
        for q in range(count):
            values[q] = x[i, order[q]]
        steepness = measure_gaps(values, count, options[1], gaps, decays)
        decayed_sums(decays, count, ones, ones, lower, upper)
        if len(cotangent):
            for q in range(count):
                values[q] = cotangent[i, 0, order[q]]
            decayed_sums(decays, count, values, values, lower_push, upper_push)
            for q in range(count):
                below = (values[q] * lower[q] - lower_push[q]) * decays[q]
                above = (values[q] * upper[q + 1] - upper_push[q + 1]) * decays[q + 1]
                out[i, 0, order[q]] = (below + above) * (steepness / 2)
        else:
            rank = 0.0
            for q in range(count):  # rounding must neither part ties nor swap neighbours
                rank = max(rank, weights[row, q] + (upper[q] - lower[q + 1]) / 2 if gaps[q] else 0.0)
                out[i, 0, order[q]] = rank


@helper
def _find_thresholds(decays: Array, count: int, lower: Array, upper: Array, thresholds: Arrays) -> None:
    """Each threshold's gap, and ½e^−distance to the item under it and to the item over it."""
    (places, under, over), gap = thresholds, 0
    for r in range(1, count):
        places[r] = gap = gap_of_threshold(r, gap, count, lower, upper)
        product = lower[gap] * upper[gap] * decays[gap]
        larger = larger_root(r - gap, product)
        smaller = product / larger
        under[r] = (smaller if r > gap else larger) / (2 * max(lower[gap], 1.0))
        over[r] = (larger if r > gap else smaller) / (2 * max(upper[gap], 1.0))
    places[0], places[count] = 0, count
    under[0] = over[0] = under[count] = over[count] = 0


@helper
def _spread_to_items(decays: Array, count: int, thresholds: Arrays, amounts: Array, work: Arrays) -> None:
    """For each item, Σ ½e^−distance · amount over the thresholds under it, and over those above it."""
    (places, under, over), (upward, downward, lower, upper) = thresholds, work
    for q in range(count + 1):
        upward[q] = downward[q] = 0
    for r in range(1, count):
        upward[places[r]] += amounts[r] * over[r]
        downward[places[r]] += amounts[r] * under[r]
    decayed_sums(decays, count, upward, downward[1:], lower, upper)


@helper
def _tails(decays: Array, count: int, thresholds: Arrays, r: int, tails: Array) -> None:
    """F(bᵣ − u) of each item, less 1 for those below the threshold."""
    gap, below, above = thresholds[0][r], -thresholds[1][r], thresholds[2][r]
    for q in range(gap - 1, -1, -1):
        tails[q], below = below, below * decays[q]
    for q in range(gap, count):
        tails[q], above = above, above * decays[q + 1]


@Kernel
def _by_thresholds(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (x, orders, counts, weights, cotangent), (out,), n = inputs, outputs, inputs[0].shape[1]
    values, gaps, decays, ones = scratch(n), scratch(n), scratch(n), scratch(n)
    lower, upper, lower_push, upper_push = scratch(n), scratch(n), scratch(n), scratch(n)
    pushes, steps, result = scratch(n), scratch(n), scratch(n)
    places, under, over = thresholds = zeros(n + 1, 0), scratch(n), scratch(n)
    _, _, from_under, from_over = work = scratch(n), scratch(n), scratch(n), scratch(n)
    operation, backward, ones[:] = options[0], len(cotangent) > 0, 1
    for i in tasks_of(worker, workers, len(x)):
        count, order, row = counts[i], orders[i], min(i, len(weights) - 1)
        for q in range(count):
            values[q], result[q] = x[i, order[q]], 0
        steepness = measure_gaps(values, count, options[1], gaps, decays)
        decayed_sums(decays, count, ones, ones, lower, upper)
        _find_thresholds(decays, count, lower, upper, thresholds)
        if operation == MATRIX:
            tails = steps
            for r in range(1, count + 1 - backward):
                _tails(decays, count, thresholds, r, tails)
                if not backward:  # `result` holds the tails of the threshold before
                    for q in range(count):
                        out[i, r - 1, order[q]] = (places[r - 1] <= q < places[r]) + (tails[q] - result[q])
                        result[q] = tails[q]
                    continue
                mass = push = 0.0
                for q in range(count):
                    pushes[q] = np.float64(cotangent[i, r, order[q]]) - cotangent[i, r - 1, order[q]]
                    mass, push = mass + abs(tails[q]), push + abs(tails[q]) * pushes[q]
                for q in range(count):
                    result[q] += abs(tails[q]) * (pushes[q] - push / mass) * steepness
            for q in range(count if backward else 0):
                out[i, 0, order[q]] = result[q]
            continue
        # The others are wᵀPv. An expectation's cotangent is v. A sort's is w, and its scores are v.
        by_rank = cotangent[i, 0] if operation == SORT and backward else weights[row]
        if operation == SORT or backward:
            height = -gaps[0]
            for q in range(count):
                height += gaps[q]
                pushes[q] = height / steepness if operation == SORT else cotangent[i, 0, order[q]]
            decayed_sums(decays, count, pushes, pushes, lower_push, upper_push)
        if operation == SORT and not backward:
            before = 0.0
            for r in range(1, count + 1):
                crossing = over[r] * upper_push[places[r]] - under[r] * lower_push[places[r]]
                shift = -pushes[r - 1]
                for q in range(places[r - 1], places[r]):
                    shift += pushes[q]
                out[i, 0, r - 1], before = values[r - 1] + (shift + (crossing - before)), crossing
            continue
        for r in range(1, count):
            steps[r] = np.float64(by_rank[r]) - by_rank[r - 1]
        _spread_to_items(decays, count, thresholds, steps, work)
        for r in range(count if operation == SORT or not backward else 0):
            for q in range(places[r], places[r + 1]):
                result[q] = by_rank[r] + (from_over[q] - from_under[q + 1])
        if backward:
            for q in range(count):
                result[q] += pushes[q] * (from_under[q + 1] + from_over[q]) * steepness
            for r in range(1, count):  # each threshold moves by a mean of its items' movements
                gap = places[r]
                push = under[r] * lower_push[gap] + over[r] * upper_push[gap]
                steps[r] *= push / (under[r] * lower[gap] + over[r] * upper[gap])
            _spread_to_items(decays, count, thresholds, steps, work)
            for q in range(count):
                result[q] -= (from_under[q + 1] + from_over[q]) * steepness
        for q in range(count):
            out[i, 0, order[q]] = result[q]


def operate(method: Laplace, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised:
    scores, counts, (batch, n) = as_array(x), as_array(count).ravel(), x.shape
    inputs = (
        scores,
        argsort(fill_padding(scores, counts)),
        counts,
        as_array(weights[0]) if weights else scores,
    )
    kernel, nanoseconds = (_ranks, 4) if operation == "rank" else (_by_thresholds, 15)
    rows, options = (
        n if operation == "matrix" else 1,
        (OPERATIONS.get(operation, -1), steepness_option(method)),
    )
    workers = count_workers(batch, scores.size * (nanoseconds + rows) / 1000)

    def run(cotangent: Array, shape: tuple[int, ...]) -> Tensor:
        out = np.zeros(shape, scores.dtype)
        kernel(workers, (*inputs, cotangent.reshape(-1, rows, n)), options, (out.reshape(batch, -1, n),))
        return torch.from_numpy(out)

    result = run(scores[:0], (batch, n, n) if operation == "matrix" else (batch, n))
    return result, lambda cotangent: run(as_array(cotangent), (batch, n))

"""The metric losses on Laplace sums. A list goes from its scores to its gradient while it is in the cache."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from newton_losses._core.launcher import Kernel, borrowing, tasks_of
from newton_losses._core.simd import Array, Arrays

from .._methods import Laplace
from . import laplace_top as top_k
from .laplace_scans import MEASURED_ROWS, VALUES, measure, steepness_option
from .laplace_sums import (
    ALL_ROWS,
    GRADIENT,
    PLACE_ROWS,
    PUSHES,
    RANK_ROWS,
    RESULT,
    WEIGHTS,
    expectation_gradient,
    expectations,
    rank_gradient,
    ranks,
)
from .metric_formulas import (
    AVERAGE_PRECISION,
    BY_MERIT,
    DIRECT,
    GAINS,
    INDEX_ROWS,
    ITEM_ROWS,
    RECIPROCAL_RANK,
    SCORES,
    SLOPES,
    SPEARMAN,
)
from .metrics import Options, finish, launch, prepare
from .misplacement import misplace
from .order import largest, order_real_items
from .workspace import workspace

_ITEM_AT = PLACE_ROWS  # one more row of `places`: the item at each position


@borrowing
def _keep_rivals(rows: Array, items: Array, count: int) -> tuple[int, np.intp]:
    """Drop all relevant items but the best, which takes their slopes. Returns the length, and that item."""
    best, kept, slope = count - 1, 0, 0.0
    while not rows[GAINS, items[best]]:
        best -= 1
    best_item = items[best]
    for q in range(count):
        items[kept] = item = items[q]
        kept += (q == best) | (rows[GAINS, item] == 0)
        slope += rows[SLOPES, item]
    rows[SLOPES, best_item] = slope
    return kept, np.intp(best_item)


@borrowing
def _share_among_tied(rows: Array, n: int, best: int, amount: float) -> None:
    """Relevant items that tie for best share its gradient, as under `amax`."""
    tied = 0
    for j in range(n):
        tied += (rows[GAINS, j] > 0) & (rows[SCORES, j] == rows[SCORES, best])
    for j in range(n if tied > 1 else 0):
        if rows[GAINS, j] > 0 and rows[SCORES, j] == rows[SCORES, best]:
            rows[DIRECT, j] += amount / tied - (amount if j == best else 0)


@borrowing
def _precisions(rows: Array, items: Array, count: int, steepness: float, work: Array, among: Array) -> float:
    """Σ slope · precision, given the ranks in `work`. `among` is the workspace of the relevant items.

    It leaves the derivatives by those ranks in `PUSHES`, and adds the rest of the gradient to `DIRECT`.
    """
    relevant, loss, positions = np.intp(0), 0.0, among[RANK_ROWS]
    for q in range(count):
        among[VALUES, relevant], positions[relevant] = work[VALUES, q], q
        relevant += rows[GAINS, items[q]] > 0
    steepness = measure(among, relevant, steepness)
    ranks(among, relevant, 1.0)
    for t in range(relevant):
        q = int(positions[t])
        place = count + 1 - work[RESULT, q]
        rate, precision = work[PUSHES, q] / place, (relevant + 1 - among[RESULT, t]) / place
        loss += work[PUSHES, q] * precision
        work[PUSHES, q], among[PUSHES, t] = rate * precision, -rate
    rank_gradient(among, relevant, steepness)
    for t in range(relevant):
        rows[DIRECT, items[int(positions[t])]] += among[GRADIENT, t]
    return loss


@Kernel
def _metric_loss(worker: int, workers: int, inputs: tuple, options: Options, outputs: Arrays) -> None:
    (table, orders, given), (batch, n), formula = inputs[5:], inputs[0].shape, options[0]
    by_ranks = formula in (SPEARMAN, AVERAGE_PRECISION)
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    work = workspace(RANK_ROWS if by_ranks else ALL_ROWS, n, 0.0)
    places = workspace(_ITEM_AT + 1, n, np.uintp(0))
    among, items = workspace(RANK_ROWS + 1, n if formula == AVERAGE_PRECISION else 0, 0.0), places[_ITEM_AT]
    for i in tasks_of(worker, workers, batch):
        count, least, factor, loss, rate = prepare(inputs[:6], i, options, rows, indices)
        if count < 0:
            outputs[3][0] = True
            return
        if not count:
            continue
        loss += misplace(rows, indices, orders[i], count, least, rate)
        for q in range(count):
            items[q] = orders[i, q]
        count, best = _keep_rivals(rows, items, count) if formula == RECIPROCAL_RANK else (count, -1)
        for q in range(count):
            work[VALUES, q], work[PUSHES, q] = rows[SCORES, items[q]], rows[SLOPES, items[q]]
        steepness = measure(work, count, given)
        if by_ranks:
            ranks(work, count, 1.0)
            loss += _precisions(rows, items, count, given, work, among) if formula == AVERAGE_PRECISION else 0
            rank_gradient(work, count, steepness)
        else:
            weights = table[0, n - count :]  # they depend on the place from the top alone
            for r in range(count):
                work[WEIGHTS, r] = weights[r]
            expectation_gradient(work, places, count, expectations(work, places, count), steepness)
        for q in range(count):
            loss += 0 if formula == AVERAGE_PRECISION else work[PUSHES, q] * work[RESULT, q]
            rows[DIRECT, items[q]] += work[GRADIENT, q]
            if items[q] == best:
                _share_among_tied(rows, n, best, work[GRADIENT, q])
        finish(rows, i, loss, factor, options[3], outputs)


@Kernel
def _recall_loss(worker: int, workers: int, inputs: tuple, options: Options, outputs: Arrays) -> None:
    """It has one threshold, so it sorts only the best scores."""
    (table, _, steepness), (batch, n), k = inputs[5:], inputs[0].shape, 0
    for r in range(n):
        k += table[0, r] > 0
    rows, indices, spare = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0), workspace(2, n, 0)
    top, work = workspace(top_k.ROWS, n, 0.0), workspace(MEASURED_ROWS, min(2 * k + 1, n), 0.0)
    scores, scratch = rows[SCORES], top[top_k.SHARES]
    for i in tasks_of(worker, workers, batch):
        count, least, factor, loss, rate = prepare(inputs[:6], i, options, rows, indices)
        if count < 0:
            outputs[3][0] = True
            return
        if not count:
            continue
        if least < count:
            largest(scores, n, count - least, spare[0], spare[1], scratch)
            cut = scratch[0]
            for j in range(n):
                scratch[j] = scores[j] if scores[j] >= cut else -math.inf
            order_real_items(scratch, scores, n, spare[0], spare[1])
            loss += misplace(rows, indices, spare[1].view(np.uint64), count, least, rate)
        if k < count:
            for j in range(top.shape[1]):
                top[top_k.SCORES, j], top[top_k.RESULT, j] = scores[j], rows[SLOPES, j]
            threshold, mass = top_k.find_threshold(top, n, count, k, steepness, work, spare)
            top_k.pull_back(top, n, threshold, mass, np.bool_(False))
            for j in range(n):
                rows[DIRECT, j] += top[top_k.RESULT, j]
            top_k.memberships(top, n, threshold, np.bool_(False))
        for item in indices[BY_MERIT, :count][::-1]:  # the relevant ones come first
            if not rows[SLOPES, item]:
                break
            loss += rows[SLOPES, item] * (top[top_k.RESULT, item] if k < count else 1)
        finish(rows, i, loss, factor, options[3], outputs)


def metric_loss(method: Laplace, formula: str, *arguments: Any) -> tuple[Tensor, ...] | None:
    sorts = formula != "recall" or method.follows_spread
    kernel = _metric_loss if sorts else _recall_loss
    return launch(kernel, steepness_option(method), sorts, formula, *arguments)

"""The metric losses as linear functions of the items' soft ranks or discounts, and their term for misplacement."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, inline, jit, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.polynomials import LN2

from .._losses._misplacement import MISPLACEMENT_WEIGHT
from .._padding import Lists
from .._request import Request
from .lists import as_float64, optional_array, read_row, workspace
from .order import argsort, order_real_items
from .spread import factor_of

FORMULAS = {
    name: code
    for code, name in enumerate(
        ("ndcg", "ndcg_of_gains", "spearman", "recall", "reciprocal_rank", "average_precision")
    )
}
NDCG, NDCG_OF_GAINS, SPEARMAN, RECALL, RECIPROCAL_RANK, AVERAGE_PRECISION = FORMULAS.values()

# Rows by item. Padding has the score −∞. A merit is a gain times its weight, and `DIRECT` is the part of the
# gradient that does not pass through the method.
SCORES, GAINS, MERITS, SLOPES, DIRECT, ITEM_ROWS = range(6)
# Rows of integers: the real items by merit, and scratch space.
BY_MERIT, _KEYS, _RUN_OF, INDEX_ROWS = range(4)

# The formula, whether to standardise the scores, whether to add the misplacement, and a factor for the results.
Options = tuple[int, bool, bool, float]


class Prepared(NamedTuple):
    length: int  # 0 if the loss is 0, and −1 if only the definition can answer
    least: int  # for `misplace`, as is `rate`. All items count as least if that term is not wanted
    factor: float  # by which the scores have been multiplied
    constant: float  # the loss at expectations of 0
    rate: float


@borrowing
def _to_gains(formula: int, rows: Array, items: Array, count: int) -> None:
    """Turn the labels in `GAINS`, by which the items stand in order, into NDCG's or Spearman's gains."""
    gains, best, start = rows[GAINS], rows[GAINS, items[count - 1]], 0
    while start < count:
        label, stop = gains[items[start]], start + 1
        while stop < count and gains[items[stop]] == label:
            stop += 1
        if formula == SPEARMAN:  # the labels' ranks, less their mean
            gain = (start + stop - count) / 2
        else:
            gain = label and math.exp(LN2 * (label - best)) * -math.expm1(-LN2 * label)
        for q in range(start, stop):
            gains[items[q]] = gain
        start = stop


@inline
def _discounted(row: Array, items: Array, first: int, count: int, discounts: Array) -> float:
    result, discounts = 0.0, discounts[len(discounts) - count :]
    for q in range(max(first, 0), count):
        result += row[items[q]] * discounts[q]
    return result


@borrowing
def linearise(
    inputs: Arrays, i: int, count: int, formula: int, rows: Array, indices: Array
) -> tuple[float, float, int]:
    """Fill in `SLOPES`, and the merits and their order.

    Returns:
        The loss's constant term, or NaN for labels that only the definition can answer; Σ|gain|, or 0 if the
        loss is 0; and how many items have the least merit.
    """
    (labels, weights, table), n = inputs[2:5], inputs[0].shape[1]
    gains, merits, items, strays = rows[GAINS], rows[MERITS], indices[BY_MERIT], 0
    lowest, highest = (0, np.finfo(np.float64).max) if formula < SPEARMAN else (-math.inf, math.inf)
    for j in range(n):
        label = labels[i, j] if rows[SCORES, j] > -math.inf else 0.0
        gains[j] = label if formula < RECALL else label > 0
        strays += not ((label >= lowest) & (label <= highest))
    if strays:
        return math.nan, 0.0, 0
    least = order_real_items(
        gains, rows[SCORES], n, indices[_KEYS], items
    )  # how many items have the lowest label
    if least == count and (formula < RECALL or not count or not gains[items[0]]):
        return 0.0, 0.0, 0
    if formula in (NDCG, SPEARMAN):
        _to_gains(formula, rows, items, count)
    first = 0 if gains[items[0]] else least  # of the items that have a gain
    size = squares = weighted = weighted_squares = 0.0
    for j in range(n):
        merits[j] = gains[j] * weights[i, j] if len(weights) else gains[j]
    for q in range(max(first, 0), count):
        gain, merit = gains[items[q]], merits[items[q]]
        size, squares = size + abs(gain), squares + gain * gain
        weighted, weighted_squares = weighted + merit, weighted_squares + merit * gain
    divisor = _discounted(gains, items, first, count, table[0]) if formula < SPEARMAN else size
    if len(weights):
        least = order_real_items(merits, rows[SCORES], n, indices[_KEYS], items)
    if formula == SPEARMAN:
        divisor = math.sqrt(squares * (float(count) ** 3 - count) / 12)
        constant = weighted_squares / squares + weighted * (count + 1) / 2 / divisor
    else:
        constant = (
            _discounted(merits, items, first, count, table[0]) if formula < SPEARMAN else weighted
        ) / divisor
    for j in range(n):
        rows[SLOPES, j] = merits[j] * (-1 / divisor)
    return constant, size, least


@borrowing
def misplace(rows: Array, indices: Array, order: Array, count: int, least: int, rate: float) -> float:
    """Write to `DIRECT` `rate` times the merit that belongs in each item's place, less its own.

    Returns its product with the scores. Within a run of tied scores, items take places by their merits. The
    first `least` places all call for the least merit, so there the `order` of the scores is of no account.
    """
    scores, items, next_place, run, distance = rows[SCORES], indices[BY_MERIT], indices[_KEYS], least, 0.0
    if least == count:
        return 0.0
    last = cut = scores[order[least]]
    while run and scores[order[run - 1]] == cut:
        run -= 1
    for q in range(max(run, 0), count):
        run, last = run if scores[order[q]] == last else q, scores[order[q]]
        indices[_RUN_OF, order[q]], next_place[q] = run, q
    for q in range(count):
        item = np.uintp(items[q])
        is_high = scores[item] >= cut
        if q >= least or is_high:
            own_run = np.uintp(indices[_RUN_OF, item])
            due = rows[MERITS, np.uintp(items[np.uintp(next_place[own_run] * is_high)])]
            next_place[own_run] += is_high
            rows[DIRECT, item] = surplus = (due - rows[MERITS, item]) * rate
            distance += surplus * scores[item]
    return distance


@borrowing
def prepare(inputs: Arrays, i: int, options: Options, rows: Array, indices: Array) -> Prepared:
    """All of list i that needs no order of the scores."""
    (x, mask), n, scores = inputs[:2], inputs[0].shape[1], rows[SCORES]
    count, real, overflows = read_row(x, mask, i, n, scores), 0 if len(mask) else n, 0
    factor = factor_of(scores, n) if options[1] else 1.0
    for j in range(n if len(mask) else 0):
        real += mask[i, j]
    for j in range(n):
        overflows += (abs(scores[j]) * factor > np.finfo(x.dtype).max) & (scores[j] > -math.inf)
        scores[j], rows[DIRECT, j] = scores[j] * factor, 0
    if count != real or overflows:
        return Prepared(-1, 0, factor, 0.0, 0.0)
    constant, size, least = linearise(inputs, i, count, options[0], rows, indices)
    count = count if size else -1 if math.isnan(constant) else 0
    return Prepared(count, least if options[2] else count, factor, constant, MISPLACEMENT_WEIGHT / size)


@borrowing
def finish(rows: Array, i: int, loss: float, factor: float, scale: float, outputs: Arrays) -> None:
    losses, gradients, slopes, _ = outputs
    losses[i] = loss * scale
    for j in range(gradients.shape[1]):
        gradients[i, j] = rows[DIRECT, j] * (factor * scale)
    for j in range(slopes.shape[1]):
        slopes[i, j] = rows[SLOPES, j] * scale


@Kernel
def _of_values(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (orders, values), n = inputs[5:], inputs[0].shape[1]
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    for i in tasks_of(worker, workers, len(values)):
        count, least, _, loss, rate = prepare(inputs[:5], i, options, rows, indices)
        if count < 0:
            outputs[3][0] = True
            return
        if count:
            loss += misplace(rows, indices, orders[i], count, least, rate)
            for j in range(n):
                loss += rows[SLOPES, j] * values[i, j]
            finish(rows, i, loss, 1.0, options[3], outputs)


def launch(
    kernel: Kernel,
    own: Array | float,
    sorts: bool,
    formula: str,
    lists: Lists,
    table: Tensor,
    misplaces: bool,
    request: Request,
) -> tuple[Tensor, ...] | None:
    """The losses, gradients and slopes. The kernel gets its `own` input, and the scores' order if it `sorts`."""
    scores, mask = as_array(lists[0]), optional_array(lists[2], np.bool_)
    (batch, n), dtype, declined = scores.shape, scores.dtype, np.zeros(1, np.bool_)
    orders = (
        argsort(np.where(mask, scores, math.inf) if len(mask) else scores)
        if sorts
        else np.empty((batch, 0), np.uint64)
    )
    inputs = (
        scores,
        mask,
        as_float64(lists[1]),
        optional_array(request.weights, dtype),
        table.numpy(),
        orders,
        own,
    )
    needs_slopes = kernel is _of_values or request.order == 2
    results = np.zeros(batch, dtype), np.zeros((batch, n), dtype), np.zeros((batch, n * needs_slopes), dtype)
    options = FORMULAS[formula], request.standardise, misplaces, request.scale
    kernel(count_workers(batch, batch * (n / 100 + 0.2)), inputs, options, (*results, declined))
    return None if declined[0] else tuple(map(torch.from_numpy, results))


def linear_metric(
    values: Tensor, formula: str, lists: Lists, table: Tensor, misplaces: bool, request: Request
) -> tuple[Tensor, ...] | None:
    """For any method's expectations. The gradients, by the scaled scores, lack what passes through those."""
    return launch(_of_values, as_array(values), misplaces, formula, lists, table, misplaces, request)


@jit
def _surpluses(x: Array, orders: Array, merits: Array, out: Array) -> None:
    """Items that do not count have the score +∞."""
    n = x.shape[1]
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    for i in range(len(x)):
        count = 0
        for j in range(n):
            rows[SCORES, j] = x[i, j] if x[i, j] < math.inf else -math.inf
            rows[MERITS, j], rows[DIRECT, j] = merits[i, j], 0
            count += x[i, j] < math.inf
        least = order_real_items(rows[MERITS], rows[SCORES], n, indices[_KEYS], indices[BY_MERIT])
        misplace(rows, indices, orders[i], count, least, 1.0)
        for j in range(n):
            out[i, j] = rows[DIRECT, j]


def misplacement(x: Tensor, merits: Tensor, mask: Tensor | None) -> Tensor:
    scores = as_array(x)
    counted = np.isfinite(scores) if mask is None else np.isfinite(scores) & as_array(mask)
    scores, slopes = np.where(counted, scores, math.inf), np.empty_like(scores)
    _surpluses(scores, argsort(scores), as_array(merits), slopes)
    return torch.from_numpy(slopes)

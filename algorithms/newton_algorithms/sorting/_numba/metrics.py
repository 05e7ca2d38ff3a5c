"""The metric losses as linear functions of the items' soft ranks or discounts, and their term for misplacement."""

import math
from typing import Any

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
) -> tuple[float, float]:
    """Fill in `SLOPES`, and the merits and their order. Returns the loss's constant term, and Σ|gain|.

    The first is NaN for labels that only the definition can answer. The second is 0 if the loss is.
    """
    (labels, weights, table), n = inputs[3:6], inputs[0].shape[1]
    gains, merits, items, strays = rows[GAINS], rows[MERITS], indices[BY_MERIT], 0
    lowest, highest = (0, np.finfo(np.float64).max) if formula < SPEARMAN else (-math.inf, math.inf)
    for j in range(n):
        label = labels[i, j] if rows[SCORES, j] > -math.inf else 0.0
        gains[j] = label if formula < RECALL else label > 0
        strays += not ((label >= lowest) & (label <= highest))
    if strays:
        return math.nan, 0.0
    least = order_real_items(
        gains, rows[SCORES], n, indices[_KEYS], items
    )  # how many items have the lowest label
    if least == count and (formula < RECALL or not count or not gains[items[0]]):
        return 0.0, 0.0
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
        order_real_items(merits, rows[SCORES], n, indices[_KEYS], items)
    if formula == SPEARMAN:
        divisor = math.sqrt(squares * (float(count) ** 3 - count) / 12)
        constant = weighted_squares / squares + weighted * (count + 1) / 2 / divisor
    else:
        constant = (
            _discounted(merits, items, first, count, table[0]) if formula < SPEARMAN else weighted
        ) / divisor
    for j in range(n):
        rows[SLOPES, j] = merits[j] * (-1 / divisor)
    return constant, size


@borrowing
def misplace(rows: Array, indices: Array, order: Array, count: int, rate: float) -> float:
    """Fill `DIRECT` with `rate` times the merit that belongs in each item's place, less its own.

    Returns its product with the scores. Within a run of tied scores, items take places by their merits.
    """
    items, next_place, run, last, distance = indices[BY_MERIT], indices[_KEYS], 0, -math.inf, 0.0
    for q in range(count):
        score = rows[SCORES, order[q]]
        run, last = run if score == last else q, score
        indices[_RUN_OF, order[q]], next_place[q] = run, q
    for q in range(count):
        item = np.uintp(items[q])
        own_run = np.uintp(indices[_RUN_OF, item])
        place = np.uintp(next_place[own_run])
        next_place[own_run] += 1
        rows[DIRECT, item] = surplus = (rows[MERITS, np.uintp(items[place])] - rows[MERITS, item]) * rate
        distance += surplus * rows[SCORES, item]
    return distance


@borrowing
def prepare(
    inputs: Arrays, i: int, options: Options, rows: Array, indices: Array
) -> tuple[int, float, float]:
    """All of list i that needs no soft ranks: its length, its scores' factor, and the loss at ranks of 0.

    The length is 0 if the loss is, and −1 if only the definition can answer.
    """
    (x, orders, mask), n, (formula, standardise, misplaces, _) = inputs[:3], inputs[0].shape[1], options
    count, real, scores = read_row(x, mask, i, n, rows[SCORES]), 0 if len(mask) else n, rows[SCORES]
    for j in range(n if len(mask) else 0):
        real += mask[i, j]
    factor = factor_of(scores, n) if standardise else 1.0
    if count != real:
        return -1, factor, 0.0
    if count and max(-scores[orders[i, 0]], scores[orders[i, count - 1]]) * factor > np.finfo(x.dtype).max:
        return -1, factor, 0.0
    for j in range(n):
        scores[j], rows[DIRECT, j] = scores[j] * factor, 0
    constant, size = linearise(inputs, i, count, formula, rows, indices)
    if not size:
        return -1 if math.isnan(constant) else 0, factor, 0.0
    if misplaces:
        constant += misplace(rows, indices, orders[i], count, MISPLACEMENT_WEIGHT / size)
    return count, factor, constant


@Kernel
def _of_values(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    values, n, scale, (losses, gradients, slopes, declined) = (
        inputs[6],
        inputs[0].shape[1],
        options[3],
        outputs,
    )
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    for i in tasks_of(worker, workers, len(values)):
        count, _, loss = prepare(inputs[:6], i, options, rows, indices)
        if count < 0:
            declined[0] = True
            return
        for j in range(n if count else 0):
            loss += rows[SLOPES, j] * values[i, j]
            gradients[i, j], slopes[i, j] = rows[DIRECT, j] * scale, rows[SLOPES, j] * scale
        losses[i] = loss * scale


def launch(
    kernel: Kernel,
    last: Array | float,
    formula: str,
    lists: Lists,
    table: Tensor,
    misplaces: bool,
    request: Request,
) -> tuple[Tensor, ...] | None:
    """The losses, gradients and slopes. `last` is the kernel's own input."""
    scores, mask = as_array(lists[0]), optional_array(lists[2], np.bool_)
    order, (batch, n), dtype = (
        argsort(np.where(mask, scores, math.inf) if len(mask) else scores),
        scores.shape,
        scores.dtype,
    )
    inputs = (
        scores,
        order,
        mask,
        as_float64(lists[1]),
        optional_array(request.weights, dtype),
        table.numpy(),
        last,
    )
    options = FORMULAS[formula], request.standardise, misplaces, request.scale
    losses, gradients, declined = np.zeros(batch, dtype), np.zeros((batch, n), dtype), np.zeros(1, np.bool_)
    slopes = np.zeros((batch, n), dtype)
    kernel(
        count_workers(batch, batch * (n / 50 + 0.2)), inputs, options, (losses, gradients, slopes, declined)
    )
    return (
        None
        if declined[0]
        else (torch.from_numpy(losses), torch.from_numpy(gradients), torch.from_numpy(slopes))
    )


def linear_metric(values: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    """For any method's expectations. The gradients lack the part that passes through them."""
    return launch(_of_values, as_array(values), *arguments)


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
        order_real_items(rows[MERITS], rows[SCORES], n, indices[_KEYS], indices[BY_MERIT])
        misplace(rows, indices, orders[i], count, 1.0)
        for j in range(n):
            out[i, j] = rows[DIRECT, j]


def misplacement(x: Tensor, merits: Tensor, mask: Tensor | None) -> Tensor:
    scores = as_array(x)
    counted = np.isfinite(scores) if mask is None else np.isfinite(scores) & as_array(mask)
    scores, slopes = np.where(counted, scores, math.inf), np.empty_like(scores)
    _surpluses(scores, argsort(scores), as_array(merits), slopes)
    return torch.from_numpy(slopes)

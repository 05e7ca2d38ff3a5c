"""Turns a list's labels into its metric loss: a constant, plus slopes times soft ranks or discounts.

The reciprocal rank and the average precision start from recall's slopes.
"""

import math

import numpy as np

from newton_losses._core.launcher import borrowing, inline
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.polynomials import LN2

from .order import order_real_items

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
BY_MERIT, KEYS, RUN_OF, INDEX_ROWS = range(4)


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
def _read_labels(inputs: Arrays, i: int, formula: int, rows: Array) -> bool:
    """Into `GAINS`: the labels, or 1 for the relevant items. False if the formula does not take one."""
    labels, flags, strays, is_graded = inputs[2], inputs[3], 0, formula in (NDCG, NDCG_OF_GAINS, SPEARMAN)
    low, high = (0, np.finfo(np.float64).max) if formula in (NDCG, NDCG_OF_GAINS) else (-math.inf, math.inf)
    for j in range(inputs[0].shape[1]):
        label = labels[i, j] if len(labels) else flags[i, j]
        label = label if rows[SCORES, j] > -math.inf else 0.0
        rows[GAINS, j] = label if is_graded else label > 0
        strays += not ((label >= low) & (label <= high))
    return not strays


@borrowing
def linearise(
    inputs: Arrays, i: int, count: int, formula: int, rows: Array, indices: Array
) -> tuple[float, float, int]:
    """Fill in `SLOPES`, and the merits and their order. `inputs` are those of `metrics.launch`.

    Returns:
        The loss's constant term, or NaN for labels that only the definition can answer; Σ|gain|, or 0 if the
        loss is 0; and how many items have the least merit.
    """
    (weights, table), n, is_ndcg = inputs[4:6], inputs[0].shape[1], formula in (NDCG, NDCG_OF_GAINS)
    gains, merits, items = rows[GAINS], rows[MERITS], indices[BY_MERIT]
    if not _read_labels(inputs, i, formula, rows):
        return math.nan, 0.0, 0
    least = order_real_items(gains, rows[SCORES], n, indices[KEYS], items)
    if least == count and (is_ndcg or formula == SPEARMAN or not count or not gains[items[0]]):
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
    divisor = _discounted(gains, items, first, count, table[0]) if is_ndcg else size
    if len(weights):
        least = order_real_items(merits, rows[SCORES], n, indices[KEYS], items)
    if formula == SPEARMAN:
        divisor = math.sqrt(squares * (float(count) ** 3 - count) / 12)
        constant = weighted_squares / squares + weighted * (count + 1) / 2 / divisor
    else:
        constant = (_discounted(merits, items, first, count, table[0]) if is_ndcg else weighted) / divisor
    for j in range(n):
        rows[SLOPES, j] = merits[j] * (-1 / divisor)
    return constant, size, least

"""The metric losses' term for how far items are from their right places."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, borrowing, jit
from newton_losses._core.simd import Array

from .metric_formulas import BY_MERIT, DIRECT, INDEX_ROWS, ITEM_ROWS, KEYS, MERITS, RUN_OF, SCORES
from .order import argsort, order_real_items
from .workspace import workspace


@borrowing
def misplace(rows: Array, indices: Array, order: Array, count: int, least: int, rate: float) -> float:
    """Write to `DIRECT` `rate` times the merit that belongs in each item's place, less its own.

    Returns its product with the scores. Within a run of tied scores, items take places by their merits. The
    first `least` places all call for the least merit, so there the `order` of the scores is of no account.
    """
    scores, items, next_place, run, distance = rows[SCORES], indices[BY_MERIT], indices[KEYS], least, 0.0
    if least == count:
        return 0.0
    last = cut = scores[order[least]]
    while run and scores[order[run - 1]] == cut:
        run -= 1
    for q in range(max(run, 0), count):
        run, last = run if scores[order[q]] == last else q, scores[order[q]]
        indices[RUN_OF, order[q]], next_place[q] = run, q
    for q in range(count):
        item = np.uintp(items[q])
        is_high = scores[item] >= cut
        if q >= least or is_high:
            own_run = np.uintp(indices[RUN_OF, item])
            due = rows[MERITS, np.uintp(items[np.uintp(next_place[own_run] * is_high)])]
            next_place[own_run] += is_high
            rows[DIRECT, item] = surplus = (due - rows[MERITS, item]) * rate
            distance += surplus * scores[item]
    return distance


@jit
def _surpluses(x: Array, orders: Array, merits: Array, out: Array) -> None:
    """Items that do not count have the score +∞."""
    n = x.shape[1]
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    for j in range(n, rows.shape[1]):
        rows[SCORES, j] = -math.inf
    for i in range(len(x)):
        count = 0
        for j in range(n):
            rows[SCORES, j] = x[i, j] if x[i, j] < math.inf else -math.inf
            rows[MERITS, j], rows[DIRECT, j] = merits[i, j], 0
            count += x[i, j] < math.inf
        least = order_real_items(rows[MERITS], rows[SCORES], n, indices[KEYS], indices[BY_MERIT])
        misplace(rows, indices, orders[i], count, least, 1.0)
        for j in range(n):
            out[i, j] = rows[DIRECT, j]


def misplacement(x: Tensor, merits: Tensor, mask: Tensor | None) -> Tensor:
    scores = as_array(x)
    counted = np.isfinite(scores) if mask is None else np.isfinite(scores) & as_array(mask)
    scores, slopes = np.where(counted, scores, math.inf), np.empty_like(scores)
    _surpluses(scores, argsort(scores), as_array(merits), slopes)
    return torch.from_numpy(slopes)

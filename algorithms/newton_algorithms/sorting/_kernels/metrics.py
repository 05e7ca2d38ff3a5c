"""NDCG's and Spearman's losses of the items' soft discounts or ranks, with their derivatives by those.

Both take `order`, which sorts each list's labels, and the `weights` of a full list's ranks. They fill in the
losses, their slopes, and the second derivative that a list's items share. They return False for labels that
only the definition can answer or refuse.
"""

import math
from typing import Any

from ..._jit import jit
from ..._lanes.elementary import LN2, helper
from ..._lanes.vector import zeros


@helper
def _real_items(order: Any, mask: Any, items: Any) -> int:
    count = 0
    for item in order:
        items[count] = item
        count += mask[item]
    return count


@jit()
def ndcg(shares: Any, labels: Any, mask: Any, order: Any, weights: Any, results: Any) -> bool:
    n, (losses, slopes, _) = labels.shape[1], results
    items, gains = zeros(n, 0), zeros(n, 0.0)
    for i in range(len(labels)):
        count = _real_items(order[i], mask[i], items)
        if not count:
            continue
        worst, best = labels[i, items[0]], labels[i, items[count - 1]]
        if not (worst >= 0 and best < math.inf):
            return False
        if worst == best:
            continue
        label = gain = ideal = reached = 0.0
        for q in range(count):
            if labels[i, items[q]] != label:
                label = labels[i, items[q]]
                gain = math.exp(LN2 * (label - best)) * -math.expm1(-LN2 * label)
            gains[q] = gain
            ideal += gain * weights[n - count + q]
            reached += gain * shares[i, items[q]]
        losses[i], scale = 1 - reached / ideal, -1 / ideal
        for q in range(count):
            slopes[i, items[q]] = gains[q] * scale
    return True


@jit()
def spearman(shares: Any, labels: Any, mask: Any, order: Any, weights: Any, results: Any) -> bool:
    losses, slopes, bends = results
    items, errors = zeros(labels.shape[1], 0), zeros(labels.shape[1], 0.0)
    for i in range(len(labels)):
        count = _real_items(order[i], mask[i], items)
        if count and math.isnan(labels[i, items[count - 1]]):
            return False
        stop, truth, spread, squares = 0, 0.0, 0.0, 0.0
        for q in range(count):
            if q == stop:  # the next run of tied labels
                while stop < count and labels[i, items[stop]] == labels[i, items[q]]:
                    stop += 1
                truth = (q + 1 + stop) / 2
            errors[q] = shares[i, items[q]] - truth
            spread += (truth - (count + 1) / 2) ** 2
            squares += errors[q] ** 2
        scale = 1 / spread if spread else 0.0
        losses[i], bends[i] = squares * scale / 2, scale
        for q in range(count):
            slopes[i, items[q]] = errors[q] * scale
    return True

"""NDCG's and Spearman's losses of the items' soft discounts or ranks, with their derivatives by those.

Both fill in the losses, their slopes, and the second derivative, which is the same for all of a list's items.
They return False for labels that only the definition can answer or refuse.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import inline, jit
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.elementary import LN2
from newton_losses._core.simd.lanes import zeros

from .lists import read_labels


def evaluate(
    formula: Callable[..., bool],
    values: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    weights: Tensor,
    scale: float,
) -> tuple[Tensor, ...] | None:
    soft, (grades, real) = values.numpy(), read_labels(labels, mask)
    if mask is not None:
        grades[~real] = math.nan  # so that padding sorts last
    (batch, n), dtype = soft.shape, soft.dtype
    results = np.zeros(batch, dtype), np.zeros((batch, n), dtype), np.zeros(batch, dtype)
    answered = formula((soft, grades, real, grades.argsort(1)), weights.numpy(), scale, results)
    return tuple(map(torch.from_numpy, results)) if answered else None


@inline
def _count(mask: Array, i: int) -> int:
    count = 0
    for j in range(mask.shape[1]):
        count += mask[i, j]
    return count


@jit
def ndcg(lists: Arrays, discounts: Array, scale: float, results: Arrays) -> bool:
    (values, labels, mask, order), (losses, slopes, _) = lists, results
    n, gains = labels.shape[1], zeros(labels.shape[1], 0.0)
    for i in range(len(labels)):
        count = _count(mask, i)
        worst, best = labels[i, order[i, 0]], labels[i, order[i, count - 1]]
        if count and not (worst >= 0 and best < math.inf):
            return False
        if not count or worst == best:
            continue
        label = gain = ideal = reached = 0.0
        for q in range(count):
            if labels[i, order[i, q]] != label:
                label = labels[i, order[i, q]]
                gain = math.exp(LN2 * (label - best)) * -math.expm1(-LN2 * label)
            gains[q] = gain
            ideal += gain * discounts[0, n - count + q]
            reached += gain * values[i, order[i, q]]
        losses[i], factor = scale * (1 - reached / ideal), -scale / ideal
        for q in range(count):
            slopes[i, order[i, q]] = gains[q] * factor
    return True


@jit
def spearman(lists: Arrays, _: Array, scale: float, results: Arrays) -> bool:
    (values, labels, mask, order), (losses, slopes, curvatures) = lists, results
    errors = zeros(labels.shape[1], 0.0)
    for i in range(len(labels)):
        count = _count(mask, i)
        if count and math.isnan(labels[i, order[i, count - 1]]):
            return False
        stop, truth, variation, squares = 0, 0.0, 0.0, 0.0
        for q in range(count):
            if q == stop:  # the next run of tied labels
                while stop < count and labels[i, order[i, stop]] == labels[i, order[i, q]]:
                    stop += 1
                truth = (q + 1 + stop) / 2
            errors[q] = values[i, order[i, q]] - truth
            variation += (truth - (count + 1) / 2) ** 2
            squares += errors[q] ** 2
        factor = scale / variation if variation else 0.0
        losses[i], curvatures[i] = squares * factor / 2, factor
        for q in range(count):
            slopes[i, order[i, q]] = errors[q] * factor
    return True

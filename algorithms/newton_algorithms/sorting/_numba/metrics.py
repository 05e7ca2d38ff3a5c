"""NDCG's and Spearman's losses of the items' soft discounts or ranks, with their derivatives by those.

Both take `order`, which sorts each list's labels, and the `weights` of a full list's ranks. They fill in the
losses, their slopes, and the second derivative, which is the same for all of a list's items. They return
False for labels that only the definition can answer or refuse.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, jit
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.elementary import LN2
from newton_losses._core.simd.lanes import zeros

from .labels import read_labels


def evaluate(
    formula: Callable[..., bool], values: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor
) -> tuple[Tensor, ...] | None:
    soft, grades = values.numpy(), read_labels(labels)
    real = np.ones(soft.shape, np.bool_) if mask is None else as_array(mask)
    grades = grades if mask is None else np.where(real, grades, np.nan)  # so that padding sorts last
    results = (
        np.zeros(len(soft), soft.dtype),
        np.zeros(soft.shape, soft.dtype),
        np.zeros(len(soft), soft.dtype),
    )
    if not formula(soft, grades, real, grades.argsort(1), weights.numpy(), results):
        return None
    return tuple(map(torch.from_numpy, results))


@jit
def ndcg(values: Array, labels: Array, mask: Array, order: Array, weights: Array, results: Arrays) -> bool:
    n, (losses, slopes, _) = labels.shape[1], results
    gains = zeros(n, 0.0)
    for i in range(len(labels)):
        items, count = order[i], np.count_nonzero(mask[i])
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
            ideal += gain * weights[0, n - count + q]
            reached += gain * values[i, items[q]]
        losses[i], scale = 1 - reached / ideal, -1 / ideal
        for q in range(count):
            slopes[i, items[q]] = gains[q] * scale
    return True


@jit
def spearman(
    values: Array, labels: Array, mask: Array, order: Array, weights: Array, results: Arrays
) -> bool:
    losses, slopes, curvatures = results
    errors = zeros(labels.shape[1], 0.0)
    for i in range(len(labels)):
        items, count = order[i], np.count_nonzero(mask[i])
        if count and math.isnan(labels[i, items[count - 1]]):
            return False
        stop, truth, variation, squares = 0, 0.0, 0.0, 0.0
        for q in range(count):
            if q == stop:  # the next run of tied labels
                while stop < count and labels[i, items[stop]] == labels[i, items[q]]:
                    stop += 1
                truth = (q + 1 + stop) / 2
            errors[q] = values[i, items[q]] - truth
            variation += (truth - (count + 1) / 2) ** 2
            squares += errors[q] ** 2
        scale = 1 / variation if variation else 0.0
        losses[i], curvatures[i] = squares * scale / 2, scale
        for q in range(count):
            slopes[i, items[q]] = errors[q] * scale
    return True

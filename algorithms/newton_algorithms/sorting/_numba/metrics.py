"""NDCG's and Spearman's losses of the items' soft discounts or ranks, and their term for misplacement.

Both fill in the losses and their slopes. They return False for labels that only the definition can answer.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, inline, jit
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.lanes import zeros
from newton_losses._core.simd.polynomials import LN2

from .lists import read_labels
from .order import argsort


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
    results = np.zeros(batch, dtype), np.zeros((batch, n), dtype)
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
    (values, labels, mask, order), (losses, slopes) = lists, results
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
    (values, labels, mask, order), (losses, slopes) = lists, results
    truths = zeros(labels.shape[1], 0.0)  # the labels' ranks, less their mean
    for i in range(len(labels)):
        count = _count(mask, i)
        if count and math.isnan(labels[i, order[i, count - 1]]):
            return False
        stop, truth, variation, covariation = 0, 0.0, 0.0, 0.0
        for q in range(count):
            if q == stop:  # the next run of tied labels
                while stop < count and labels[i, order[i, stop]] == labels[i, order[i, q]]:
                    stop += 1
                truth = (q + stop - count) / 2
            truths[q] = truth
            variation += truth**2
            covariation += truth * (values[i, order[i, q]] - (count + 1) / 2)
        if variation:
            factor = -scale / math.sqrt(variation * (float(count) ** 3 - count) / 12)
            losses[i] = scale + covariation * factor
            for q in range(count):
                slopes[i, order[i, q]] = truths[q] * factor
    return True


@jit
def _gather(x: Array, order: Array, out: Array) -> None:
    for i in range(len(x)):
        for q in range(x.shape[1]):
            out[i, q] = x[i, order[i, q]]


@jit
def _surpluses(merits: Array, by_merit: Array, by_score: Array, out: Array) -> None:
    for i in range(len(merits)):
        for q in range(merits.shape[1]):
            item = by_merit[i, by_score[i, q]]
            if merits[i, item] < math.inf:
                out[i, item] = merits[i, by_merit[i, q]] - merits[i, item]


def misplacement(x: Tensor, merits: Tensor, mask: Tensor | None) -> Tensor:
    scores, worth = as_array(x), as_array(merits)
    counted = np.isfinite(scores) if mask is None else np.isfinite(scores) & as_array(mask)
    if not counted.all():
        scores, worth = np.where(counted, scores, math.inf), np.where(counted, worth, math.inf)
    by_merit, arranged, slopes = argsort(worth, stable=True), np.empty_like(scores), np.zeros_like(scores)
    _gather(scores, by_merit, arranged)
    _surpluses(worth, by_merit, argsort(arranged, stable=True), slopes)
    return torch.from_numpy(slopes)

"""Reads padded and labelled lists for the other kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, inline, jit
from newton_losses._core.simd import Array, Arrays

from .._padding import Packed


@inline
def _pack_list(x: Array, mask: Array, i: int, items: Array) -> int:
    """Order the items of list i as `_padding.pack` does, and count those that are real and not infinite."""
    n, count = len(items), 0
    for j in range(n):
        items[count] = items[n - 1 - (j - count)] = j  # both ends of the free slots, to spare a branch
        count += mask[i, j] & (abs(x[i, j]) != math.inf)
    return count


@jit
def _pack(x: Array, mask: Array, packed: Array, counts: Array, items: Array) -> bool:
    is_finite = True
    for i in range(len(x)):
        counts[i, 0] = _pack_list(x, mask, i, items[i])
        for slot, item in enumerate(items[i]):
            packed[i, slot] = x[i, item] if mask[i, item] else 0
            is_finite &= math.isfinite(packed[i, slot])
    return is_finite


@jit
def _count_if_finite(x: Array, counts: Array) -> bool:
    counts[:], strays = x.shape[1], 0
    scores = x.ravel()
    for j in range(len(scores)):  # by index, or the loop is not vectorised
        strays += not abs(scores[j]) < math.inf
    return strays == 0


def pack(x: Tensor, mask: Tensor | None) -> Packed | None:
    """None unless the scores of all real items are finite."""
    scores = as_array(x)
    counts = np.empty((len(scores), 1), np.int64)
    if mask is None:
        return Packed(x, torch.from_numpy(counts)) if _count_if_finite(scores, counts) else None
    arrays = np.empty_like(scores), counts, np.empty(scores.shape, np.int64)
    return Packed(*map(torch.from_numpy, arrays)) if _pack(scores, as_array(mask), *arrays) else None


def read_labels(labels: Tensor, mask: Tensor | None) -> Arrays:
    """Copies of the labels in float64 and of the mask, so that a later Hessian sees the same numbers."""
    grades = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    real = np.empty(grades.shape, np.bool_)
    real[...] = True if mask is None else mask.numpy()
    return grades.astype(np.float64, order="C"), real


@inline
def find_groups(lists: Arrays, i: int, items: Array, groups: Array, scratch: Array, gradients: Array) -> int:
    """Pack list i into `items`, and name the group of each by the number of lower labels.

    Returns:
        The list's length; 0 if it has only one label; −1 if it holds a NaN, which then fills its gradient.
    """
    x, labels, mask, counts, _ = lists
    counts[i] = count = _pack_list(x, mask, i, items)
    unknown = graded = False
    for j in range(count):
        scratch[j] = labels[i, items[j]]
        unknown |= math.isnan(x[i, items[j]]) | math.isnan(scratch[j])
    for j in range(count):
        label, lower = scratch[j], 0
        for k in range(count):
            lower += scratch[k] < label
        groups[j] = lower
        graded |= lower > 0
    for j in range(count if unknown else 0):
        gradients[i, items[j]] = math.nan
    return -1 if unknown else count if graded else 0

"""Reads padded and labelled lists for the other kernels."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, borrowing, inline, jit
from newton_losses._core.simd import Array, Arrays

from .._padding import Packed


def optional_array(x: Tensor | None, dtype: Any) -> Array:
    """An empty array for None, so that one compiled kernel serves both."""
    return np.empty((0, 0), dtype) if x is None else as_array(x)


def as_float64(labels: Tensor) -> Array:
    """A contiguous copy."""
    labels = labels.float() if labels.dtype == torch.bfloat16 else labels
    return labels.numpy(force=True).astype(np.float64, order="C")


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
def _is_finite(x: Array) -> bool:
    scores, strays = x.ravel(), 0
    for j in range(len(scores)):  # by index, or the loop is not vectorised
        strays += not abs(scores[j]) < math.inf
    return strays == 0


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # a later call may need a gradient
def _full_counts(shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.full((shape[0], 1), shape[1], np.int64))


def pack(x: Tensor, mask: Tensor | None) -> Packed | None:
    """None unless the scores of all real items are finite."""
    scores = as_array(x)
    if mask is None:
        return Packed(x, _full_counts(scores.shape)) if _is_finite(scores) else None
    arrays = np.empty_like(scores), np.empty((len(scores), 1), np.int64), np.empty(scores.shape, np.int64)
    return Packed(*map(torch.from_numpy, arrays)) if _pack(scores, as_array(mask), *arrays) else None


def read_labels(labels: Tensor, mask: Tensor | None) -> Arrays:
    """Copies of the labels in float64 and of the mask, so that a later Hessian sees the same numbers."""
    real = np.empty(labels.shape, np.bool_)
    real[...] = True if mask is None else mask.numpy()
    return as_float64(labels), real


@jit
def _flag(classes: Array, flags: Array) -> bool:
    for i, index in enumerate(classes):
        if not 0 <= index < flags.shape[1]:
            return False
        flags[i, index] = True
    return True


def flags(classes: Tensor, shape: torch.Size, ignore_index: int) -> Tensor | None:
    """None unless each list has a class index in range, and none is ignored."""
    indices, found = as_array(classes).astype(np.int64, copy=False).ravel(), np.zeros(shape, np.bool_)
    if (0 <= ignore_index < shape[-1] and ignore_index in indices) or not found.size:
        return None
    return torch.from_numpy(found) if _flag(indices, found.reshape(-1, shape[-1])) else None


@inline
def find_groups(lists: Arrays, i: int, items: Array, groups: Array, scratch: Array, gradients: Array) -> int:
    """Pack list i into `items`, and name the group of each by the number of lower labels.

    Returns:
        The list's length; 0 if it has only one label; −1 if it holds a NaN, which then fills its gradient.
    """
    x, labels, mask, counts = lists[:4]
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


@borrowing
def weigh_groups(weights: Array, items: Array, groups: Array, count: int, means: Array) -> None:
    """The mean weight of each group that `find_groups` has named."""
    for g in range(count):
        means[g] = 0
    for j in range(count):
        size = 0
        for k in range(count):
            size += groups[k] == groups[j]
        means[groups[j]] += weights[items[j]] / size


def item_weights(weights: tuple[Tensor, ...], batch: int) -> Array:
    """With no columns if there are none."""
    return as_float64(weights[0]) if weights else np.empty((batch, 0))

"""Reads labels for the losses' kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import helper
from newton_losses._core.simd import Array, Arrays


def read_labels(labels: Tensor) -> Array:
    """A copy in float64, so that a Hessian asked for later sees the same numbers."""
    labels = labels.float() if labels.dtype == torch.bfloat16 else labels
    return labels.numpy(force=True).astype(np.float64, order="C")


@helper
def find_groups(lists: Arrays, i: int, groups: Array, scratch: Array, gradients: Array) -> int:
    """Name the group of each slot of packed list i by the number of lower labels.

    Returns:
        The list's length; 0 if it has only one label; −1 if it holds a NaN, which then fills its gradient.
    """
    x, counts, items, labels, _ = lists
    count, unknown, graded = counts[i, 0], False, False
    for j in range(count):
        scratch[j] = labels[i, items[i, j]]
        unknown |= math.isnan(x[i, j]) | math.isnan(scratch[j])
    for j in range(count):
        label, lower = scratch[j], 0
        for k in range(count):
            lower += scratch[k] < label
        groups[j] = lower
        graded |= lower > 0
        if unknown:
            gradients[i, items[i, j]] = math.nan
    return -1 if unknown else count if graded else 0

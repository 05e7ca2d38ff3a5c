"""`_padding.pack` in one pass."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, jit
from newton_losses._core.simd import Array

from .._padding import Packed


@jit
def _pack(x: Array, mask: Array | None, packed: Array, counts: Array, items: Array) -> bool:
    n, is_finite = x.shape[1], True
    for i in range(len(x)):
        count = 0
        for j in range(n):
            real = True if mask is None else mask[i, j]
            # Writing to both ends of the free slots spares a branch that cannot be predicted.
            items[i, count] = items[i, n - 1 - (j - count)] = j
            count += real & (abs(x[i, j]) != math.inf)
            is_finite &= (not real) | (abs(x[i, j]) < math.inf)
        counts[i, 0] = count
        for slot in range(count):
            packed[i, slot] = x[i, items[i, slot]]
    return is_finite


def pack(x: Tensor, mask: Tensor | None) -> tuple[Packed, bool]:
    """A copy of the lists without padding and infinite scores, and whether every real score is finite."""
    scores = as_array(x)
    packed, items = np.zeros(scores.shape, scores.dtype), np.empty(scores.shape, np.int64)
    counts = np.empty((len(scores), 1), np.int64)
    is_finite = _pack(scores, None if mask is None else as_array(mask), packed, counts, items)
    return Packed(torch.from_numpy(packed), torch.from_numpy(counts), torch.from_numpy(items)), is_finite

"""Sorts lists for the other kernels, with NumPy's vectorised sort."""

import math

import numpy as np

from newton_losses._core.launcher import jit
from newton_losses._core.simd import Array

_INDEX_BITS = 32


@jit
def _keys(bits: Array, keys: Array) -> None:
    """Integers in the order of the float32 numbers with these bits, each with its index in the low half."""
    for i in range(len(bits)):
        for j in range(bits.shape[1]):
            magnitude = np.int64(bits[i, j] & 0x7FFFFFFF)
            keys[i, j] = ((-magnitude if bits[i, j] < 0 else magnitude) << _INDEX_BITS) | j


def argsort(rows: Array, *, stable: bool = False) -> Array:
    if rows.dtype != np.float32 or rows.size < 256 or rows.shape[1] > 2**_INDEX_BITS:
        return rows.argsort(1, stable=stable).view(np.uint64)
    keys = np.empty(rows.shape, np.int64)  # sorting is faster than argsort
    _keys(rows.view(np.int32), keys)
    keys.sort(1)
    keys &= 2**_INDEX_BITS - 1
    return keys.view(np.uint64)


def fill_padding(scores: Array, counts: Array, filler: float = math.inf) -> Array:
    n = scores.shape[1]
    return (
        scores if counts[counts.argmin()] == n else np.where(np.arange(n) < counts[:, None], scores, filler)
    )

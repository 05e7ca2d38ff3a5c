"""Prepares lists for the other kernels, in one call where NumPy would take several."""

import math
from typing import Any

import numpy as np

from ..._jit import jit
from ..._lanes.vector import zeros


@jit()
def bound(x: Any, limit: float, out: Any) -> bool:
    """Copy `x` with its finite entries clamped to ±`limit`, and say whether all are finite."""
    source, target, strays = x.reshape(-1), out.reshape(-1), 0
    for j in range(len(source)):
        value = source[j]
        finite = abs(value) < math.inf
        target[j] = max(min(value, limit), -limit) if finite else value
        strays += not finite
    return strays == 0


@jit()
def move(source: Any, mask: Any, to_front: bool, out: Any, counts: Any) -> None:
    """Move the real items of (list, row, item) to the front, or back to their places; and count them."""
    items = zeros(mask.shape[1], np.uintp(0))
    for i in range(len(mask)):
        count = 0
        for j in range(len(items)):
            items[count] = j
            count += mask[i, j]
        counts[i] = count
        for row in range(min(source.shape[1], count)):
            for q in range(count):
                if to_front:
                    out[i, row, q] = source[i, row, items[q]]
                else:
                    out[i, row, items[q]] = source[i, row, q]

"""The factor that standardises each list of a loss."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, borrowing, jit
from newton_losses._core.simd import Array
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import absolute, total
from newton_losses._core.simd.lanes import constant, where

from .._spread import DEVIATION_POWER, LEAST_DEVIATION, SENTINEL
from .lists import optional_array
from .workspace import read_row, vectors_for, workspace


@borrowing
def factor_of(scores: Array, n: int) -> float:
    """Of a list from `read_row`."""
    counts = sums = squares = constant(scores, 0)
    for v in range(vectors_for(n)):
        is_counted = absolute(as_lanes(scores)[v]) < SENTINEL
        x = where(is_counted, as_lanes(scores)[v], 0)
        counts, sums, squares = where(is_counted, counts + 1, counts), sums + x, squares + x * x
    count = max(total(counts), 1)
    variance = total(squares) / count - (total(sums) / count) ** 2
    octaves = np.rint(5 * math.log2(max(variance, LEAST_DEVIATION**2))) / 10
    return np.exp2(-DEVIATION_POWER * octaves)


@jit
def _factors(x: Array, mask: Array, factors: Array) -> None:
    scores = workspace(1, x.shape[1], 0.0)[0]
    for i in range(len(x)):
        read_row(x, mask, i, x.shape[1], scores)
        factors[i, 0] = factor_of(scores, x.shape[1])


def standardising_factor(x: Tensor, mask: Tensor | None) -> Tensor:
    scores = as_array(x)
    factors = np.empty((len(scores), 1), scores.dtype)
    _factors(scores, optional_array(mask, np.bool_), factors)
    return torch.from_numpy(factors)

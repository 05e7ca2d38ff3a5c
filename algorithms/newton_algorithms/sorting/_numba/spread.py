"""The factor that standardises each list of a loss."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import as_array, jit
from newton_losses._core.simd import Array
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import total
from newton_losses._core.simd.lanes import WIDTH, constant

from .._spread import DEVIATION_POWER, LEAST_DEVIATION, SENTINEL
from .laplace_scans import scratch


@jit
def _factors(x: Array, factors: Array) -> None:
    counted = scratch(x.shape[1])
    vectors = as_lanes(counted.reshape(-1, WIDTH))
    for i in range(len(x)):
        count, sums, squares = 0, constant(counted, 0), constant(counted, 0)
        for j in range(x.shape[1]):
            counted[j] = x[i, j] if abs(x[i, j]) < SENTINEL else 0
            count += abs(x[i, j]) < SENTINEL
        for v in range(len(vectors)):
            sums, squares = sums + vectors[v], squares + vectors[v] * vectors[v]
        variance = total(squares) / max(count, 1) - (total(sums) / max(count, 1)) ** 2
        octaves = np.rint(5 * math.log2(max(variance, LEAST_DEVIATION**2))) / 10
        factors[i, 0] = 2.0 ** (-DEVIATION_POWER * octaves)


def standardising_factor(x: Tensor, mask: Tensor | None) -> Tensor:
    scores = as_array(x) if mask is None else np.where(as_array(mask), as_array(x), math.inf)
    factors = np.empty((len(scores), 1), scores.dtype)
    _factors(scores, factors)
    return torch.from_numpy(factors)

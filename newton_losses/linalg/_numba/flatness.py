"""The logarithm of a spectrum's flatness."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import jit
from ..._core.simd import Array

_MOST_VALUES = 2000  # torch's logarithms are vectorised


@jit
def _log_flatness(out: Array, values: Array, floors: Array) -> None:
    count, n = values.shape
    for k in range(count):
        mean = total = 0.0
        for i in range(n):
            mean += values[k, i] / n
        for i in range(n):
            excess = (values[k, i] - mean) / mean
            log = math.log(values[k, i] / mean) if excess < -0.5 else math.log1p(excess)
            total += -np.inf if values[k, i] <= floors[k, i] else log - excess
        out[k] = total / n


def log_flatness(values: Tensor, floors: Tensor) -> Tensor | None:
    spectra = values.numpy()
    if spectra.size > _MOST_VALUES:
        return None
    out, n = np.empty(spectra.shape[:-1], spectra.dtype), spectra.shape[-1]
    _log_flatness(out.reshape(-1), spectra.reshape(-1, n), floors.numpy().reshape(-1, n))
    return torch.from_numpy(out)

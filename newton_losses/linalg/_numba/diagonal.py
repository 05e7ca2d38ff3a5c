"""The coupled iterations in the eigenbasis, where a tangent's entries do not mix."""

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, as_array, tasks_of
from ..._core.simd import Arrays
from ..._core.simd.lanes import zeros
from .._coupled import Weights
from .matrices import as_batch, workers_for


@Kernel
def _run(worker: int, workers: int, inputs: Arrays, options: tuple[bool], outputs: Arrays) -> None:
    (values, G, weights), (inverse,), (roots, tangents) = inputs, options, outputs
    (count, n), number = values.shape, values[0, 0]
    y, z, t, r = zeros(n, number), zeros(n, number), zeros(n, number), zeros(n, number)
    dy, dz = zeros((n, n), number), zeros((n, n), number)
    for k in tasks_of(worker, workers, count):
        for i in range(n):
            y[i], z[i] = values[k, i], 1
            for j in range(n):
                dy[i, j], dz[i, j] = G[k, i, j], 0
        for step in range(len(weights)):
            a, b, c = weights[step, 0], weights[step, 1], weights[step, 2]
            for i in range(n):
                r[i] = 1 / (1 + c * z[i] * y[i])
                t[i] = (a + b * z[i] * y[i]) * r[i]
            for i in range(n):
                y_i, z_i, t_i, slope = y[i], z[i], t[i], (b - a * c) * r[i]
                for j in range(n):
                    dt = (dz[i, j] * y[j] + z_i * dy[i, j]) * r[j] * slope
                    dy[i, j], dz[i, j] = dy[i, j] * t[j] + y_i * dt, dt * z[j] + t_i * dz[i, j]
            for i in range(n):
                y[i], z[i] = y[i] * t[i], t[i] * z[i]
        for i in range(n):
            roots[k, i] = z[i] if inverse else y[i]
            for j in range(n):
                tangents[k, i, j] = dz[i, j] if inverse else dy[i, j]


def run_in_basis(values: Tensor, G: Tensor, weights: list[Weights], inverse: bool) -> tuple[Tensor, Tensor]:
    spectra, directions = as_array(values), as_batch(G)
    outputs = np.empty_like(spectra), np.empty_like(directions)
    inputs = spectra, directions, np.array(weights, spectra.dtype)
    _run(workers_for(len(spectra), G.shape[-1], len(weights)), inputs, (inverse,), outputs)
    return torch.from_numpy(outputs[0]), torch.from_numpy(outputs[1])

"""Matrices and gradients that are simple in a basis of eigenvectors."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, as_array, helper, tasks_of
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import zeros
from .._kernels import is_small
from .._symmetric import tie_bounds
from .matrices import as_batch, as_symmetric_batch, borrowed, launch, symmetric_part
from .products import multiply
from .transpose import transpose


@helper
def _from_basis(out: Array, inner: Array, rows: Array, scratch: Array) -> None:
    """The symmetric part of V · inner · Vᵀ. It overwrites `inner`."""
    n = len(rows)
    multiply(scratch, inner, rows, n, False)
    multiply(inner, rows.T, scratch, n, False)
    symmetric_part(out, inner, n, 1.0)


@helper
def assemble_one(out: Array, values: Array, rows: Array, scratch: Array) -> None:
    n = len(rows)
    for i in range(n):
        value = values[i]
        for j in range(n):
            scratch[i, j] = value * rows[i, j]
    multiply(out, rows.T, scratch, n, False)


@Kernel
def _assemble(worker: int, workers: int, inputs: Arrays, options: tuple[()], outputs: Arrays) -> None:
    values, rows, out = borrowed(inputs[0]), borrowed(inputs[1]), borrowed(outputs[0])
    count, n = values.shape
    scaled = zeros((n, n), values[0, 0])
    for k in tasks_of(worker, workers, count):
        assemble_one(out[k], values[k], rows[k], scaled)


def assemble(values: Tensor, vectors: Tensor) -> Tensor | None:
    if not is_small(vectors) or values.shape != vectors.shape[:-1] or values.dtype != vectors.dtype:
        return None
    rows = as_batch(vectors.mT)
    return launch(_assemble, (as_array(values).reshape(rows.shape[:2]), rows), (), vectors.shape, products=1)


@helper
def weigh(out: Array, rows: Array, weights: Array, G: Array, inner: Array, scratch: Array) -> None:
    """`weigh_in_basis` of one matrix, for symmetric weights. `out` may be `G`."""
    n = len(rows)
    multiply(inner, rows, G, n, False)
    transpose(scratch, inner, n, n)
    multiply(inner, rows, scratch, n, False)  # (VᵀGV)ᵀ
    for i in range(n):
        for j in range(n):
            inner[i, j] *= weights[i, j]
    _from_basis(out, inner, rows, scratch)


@Kernel
def _weigh_in_basis(worker: int, workers: int, inputs: Arrays, options: tuple[()], outputs: Arrays) -> None:
    rows, weights, G, out = (
        borrowed(inputs[0]),
        borrowed(inputs[1]),
        borrowed(inputs[2]),
        borrowed(outputs[0]),
    )
    count, n, _ = rows.shape
    inner, scratch = zeros((n, n), G[0, 0, 0]), zeros((n, n), G[0, 0, 0])
    for k in tasks_of(worker, workers, count):
        weigh(out[k], rows[k], weights[k], G[k], inner, scratch)


def weigh_in_basis(vectors: Tensor, weights: Tensor, G: Tensor) -> Tensor | None:
    if not is_small(G):
        return None
    inputs = as_batch(vectors.mT), as_batch(weights), as_symmetric_batch(G)
    return launch(_weigh_in_basis, inputs, (), G.shape, products=4)


@Kernel
def _exact_gradient(
    worker: int, workers: int, inputs: Arrays, options: tuple[float, float], outputs: Arrays
) -> None:
    (values, floors, value_grads, vectors, vector_grads), (reach, noise), (out,) = inputs, options, outputs
    (count, n), number = values.shape, values[0, 0]
    inner, rows, scratch, sizes = (
        zeros((n, n), number),
        zeros((n, n), number),
        zeros((n, n), number),
        zeros(n, 0.0),
    )
    for k in tasks_of(worker, workers, count):
        transpose(rows, vectors[k], n, n)
        multiply(scratch, rows, vector_grads[k], n, False)  # the overlaps
        measured = False
        for j in range(n):
            inner[j, j] = value_grads[k, j]
            for i in range(j):
                gap, floor = values[k, j] - values[k, i], max(floors[k, i], floors[k, j])
                torque = scratch[i, j] - scratch[j, i]
                if gap <= reach * floor:
                    if not measured:
                        measured = True
                        _column_norms(sizes, scratch)
                    if gap <= floor or abs(torque) <= noise * max(sizes[i], sizes[j]):
                        gap = np.inf
                inner[i, j] = inner[j, i] = torque / gap / 2
        _from_basis(out[k], inner, rows, scratch)


@helper
def _column_norms(out: Array, A: Array) -> None:
    for j in range(len(A)):
        squares = 0.0
        for i in range(len(A)):
            squares += np.float64(A[i, j]) ** 2
        out[j] = math.sqrt(squares)


def eigh_gradient(
    values: Tensor,
    vectors: Tensor,
    floors: Tensor,
    value_grads: Tensor | None,
    vector_grads: Tensor | None,
    backward: str,
    dtype: torch.dtype,
) -> Tensor | None:
    if backward != "exact" or vector_grads is None or not is_small(vectors):
        return None
    n = values.shape[-1]
    spectra = as_array(values).reshape(-1, n)
    diagonals = np.zeros_like(spectra) if value_grads is None else as_array(value_grads).reshape(-1, n)
    inputs = spectra, as_array(floors).reshape(-1, n), diagonals, as_batch(vectors), as_batch(vector_grads)
    return launch(_exact_gradient, inputs, tie_bounds(values, dtype), vectors.shape, products=3)

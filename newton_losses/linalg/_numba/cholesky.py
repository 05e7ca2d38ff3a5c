"""Cholesky's method, and the solves and gradients that use its factor."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, helper, tasks_of
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import WIDTH, lane, where, zeros
from .._kernels import is_small
from .matrices import (
    as_batch,
    as_symmetric_batch,
    borrowed,
    columns_of,
    combine_rows,
    in_lanes,
    launch,
    padded,
    symmetrise,
    workers_for,
)

_MOST_COLUMNS = 4  # LAPACK shares its work among more


@helper
def cholesky(a: Array, n: int, shift: float, column: Array) -> bool:
    """Overwrite the padded `a` with U, where UᵀU = a + shift·I. False if that is not positive definite."""
    rows = in_lanes(a)
    for i in range(len(a)):
        column[i] = 0
    for i in range(n):
        for k in range(i):
            column[k] = a[k, i]
        first, at = i // WIDTH, i % WIDTH
        head = rows[i, first] - combine_rows(a, column, first, i)
        pivot = lane(head, at) + shift
        if not pivot > 0:
            return False
        root, columns = math.sqrt(pivot), columns_of(first, head)
        rows[i, first] = where(columns > i, head / root, where(columns == i, root, head - head))
        for b in range(max(first + 1, 0), rows.shape[1]):
            rows[i, b] = (rows[i, b] - combine_rows(a, column, b, i)) / root
    return True


@Kernel
def _factorise(
    worker: int, workers: int, inputs: Arrays, options: tuple[float, float], outputs: Arrays
) -> None:
    A, (slack, damping), (factors, refused) = borrowed(inputs[0]), options, outputs
    count, n, _ = A.shape
    a = padded(n, 0.0)
    column = zeros(len(a), 0.0)
    for k in tasks_of(worker, workers, count):
        if math.isnan(symmetrise(a, A[k], slack)) or not cholesky(a, n, damping, column):
            refused[0] = True
            return
        for i in range(n):
            for j in range(n):
                factors[k, i, j] = a[i, j] if j >= i else 0.0


def factorise(A: Tensor, slack: float, damping: float) -> Tensor | None:
    if not is_small(A):
        return None
    batch = as_symmetric_batch(A)
    factors, refused = np.empty(batch.shape), np.zeros(1, np.bool_)
    _factorise(workers_for(len(batch), A.shape[-1], 3), (batch,), (slack, float(damping)), (factors, refused))
    return None if refused[0] else torch.from_numpy(factors.reshape(A.shape).swapaxes(-1, -2))


@Kernel
def _substitute(worker: int, workers: int, inputs: Arrays, options: tuple[()], outputs: Arrays) -> None:
    (U, B), (X,) = inputs, outputs
    count, n, columns = B.shape
    x = zeros(n, 0.0)
    for k in tasks_of(worker, workers, count):
        for column in range(columns):
            for i in range(n):
                x[i] = B[k, i, column]
            for i in range(n):
                x[i] = known = x[i] / U[k, i, i]
                for j in range(max(i + 1, 0), n):
                    x[j] -= known * U[k, i, j]
            for i in range(n - 1, -1, -1):
                rest = x[i]
                for j in range(n - 1, i, -1):  # the newest unknown comes last, so that rows overlap in time
                    rest -= U[k, i, j] * x[j]
                X[k, i, column] = x[i] = rest / U[k, i, i]


def substitute(factor: Tensor, B: Tensor) -> Tensor | None:
    *batch, n, columns = B.shape
    if not is_small(factor) or columns > _MOST_COLUMNS or factor.shape != (*batch, n, n):
        return None
    sides = as_batch(B)
    X = np.empty_like(sides)
    _substitute(workers_for(len(X), n, columns), (as_batch(factor.mT), sides), (), (X,))
    return torch.from_numpy(X.reshape(B.shape))


@Kernel
def _matrix_gradient(worker: int, workers: int, inputs: Arrays, options: tuple[()], outputs: Arrays) -> None:
    (H, X), (out,) = inputs, outputs
    count, n = X.shape
    for k in tasks_of(worker, workers, count):
        for i in range(n):
            h, x = H[k, i] / -2.0, X[k, i] / -2.0
            for j in range(n):
                out[k, i, j] = h * X[k, j] + x * H[k, j]


def matrix_gradient(A: Tensor, H: Tensor, X: Tensor) -> Tensor | None:
    if X.shape != (*A.shape[:-1], 1) or X.dtype != A.dtype:
        return None
    inputs = as_batch(H).reshape(-1, A.shape[-1]), as_batch(X).reshape(-1, A.shape[-1])
    gradient = launch(_matrix_gradient, inputs, (), A.shape, products=0.5)
    return gradient if A.stride(-1) == 1 else gradient.mT  # in A's layout, which spares autograd a copy

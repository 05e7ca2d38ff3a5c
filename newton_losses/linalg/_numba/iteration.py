"""Roots by iteration, of matrices that pass the checks and are not zero, and their dense gradients."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, helper, inline, tasks_of
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import WIDTH, constant, where, zeros
from .._coupled import PUBLISHED_WEIGHTS, converging_weights, has_dense_gradient
from .._kernels import is_small
from .._symmetric import underflow
from .cholesky import cholesky
from .coupled import run
from .matrices import (
    as_symmetric_batch,
    borrowed,
    columns_of,
    combine_rows,
    in_lanes,
    inner_product,
    is_graded,
    padded,
    scale,
    symmetric_part,
    symmetrise,
    workers_for,
)

Checks = tuple[float, float, float, bool]  # slack, underflow, eps, and whether the matrix must be definite


@helper
def _prepare(unit: Array, factor: Array, column: Array, A: Array, checks: Checks) -> tuple[float, float]:
    """`_by_trace` and `_lift`. Returns the trace, or NaN if they must see the matrix, and the ridge."""
    (slack, underflow, eps, definite), n, trace, ridge = checks, len(A), 0.0, 0.0
    for i in range(n):
        trace += A[i, i]
    if math.isnan(symmetrise(unit, A, slack)) or not underflow < trace < 1 / underflow:
        return np.nan, ridge
    scale(unit, unit, n, 1 / trace)
    norm = max(math.sqrt(inner_product(unit, unit, n)), 1 / n)
    while True:
        scale(factor, unit, n, 1.0)
        if cholesky(factor, n, ridge - eps * norm, column):
            return trace, ridge
        if definite or not ridge <= slack * norm < np.inf:
            return np.nan, ridge
        ridge = 2 * (ridge + eps * norm)


@inline
def _add_to_diagonal(a: Array, n: int, value: float) -> None:
    for i in range(n):
        a[i, i] += value


@Kernel
def _conditions(worker: int, workers: int, inputs: Arrays, checks: Checks, outputs: Arrays) -> None:
    """A bound on each matrix's condition number, or NaN."""
    (A,), (conditions,) = inputs, outputs
    (count, n, _), number, zero = A.shape, A[0, 0, 0], constant(A, 0)
    unit, factor, inverse = padded(n, number), padded(n, number), padded(n, number)
    column = zeros(len(unit), number)
    for k in tasks_of(worker, workers, count):
        trace, ridge = _prepare(unit, factor, column, A[k], checks)
        if math.isnan(trace) or is_graded(A[k]):
            conditions[k] = np.nan
            return
        column[:] = 0
        for i in range(n):
            for j in range(i):
                column[j] = factor[j, i]
            for b in range(i // WIDTH + 1):
                row = where(columns_of(b, zero) == i, 1, zero) - combine_rows(inverse, column, b, i)
                in_lanes(inverse)[i, b] = row / factor[i, i]
        _add_to_diagonal(unit, n, ridge)
        conditions[k] = inner_product(inverse, inverse, n) * math.sqrt(inner_product(unit, unit, n))
        if not conditions[k] < np.inf:  # an overflow must not reach the next matrix
            conditions[k], inverse[:] = np.inf, 0


@Kernel
def _iterate(
    worker: int,
    workers: int,
    inputs: Arrays,
    options: tuple[float, float, float, bool, bool, bool],
    outputs: Arrays,
) -> None:
    (A, G, weights), checks, (inverse, converges), (out, refused) = inputs, options[:4], options[4:], outputs
    (count, n, _), number, power = A.shape, A[0, 0, 0], -0.5 if inverse else 0.5
    unit, factor, direction = padded(n, number), padded(n, number), padded(n, number)
    iterates, column = zeros((4, 2 if len(G) else 1, n, len(unit)), number), zeros(len(unit), number)
    A, G, out, start = borrowed(A), borrowed(G), borrowed(out), iterates[0, 0]
    for k in tasks_of(worker, workers, count):
        size, ridge = _prepare(unit, factor, column, A[k], checks)
        if math.isnan(size):
            refused[0] = True
            return
        scale(start, unit, n, 1.0)
        _add_to_diagonal(start, n, ridge)
        if converges:
            top = math.sqrt(inner_product(start, start, n))
            scale(start, start, n, 1 / top)
            size *= top
        if len(G):
            symmetric_part(direction, G[k], n, 1.0)
            scale(iterates[0, 1], direction, n, 1.0)
        result = run(iterates, n, weights, inverse, column)
        last = result[len(result) - 1]
        if len(G):
            through_trace = power * inner_product(result[0], direction, n) - inner_product(last, unit, n)
            _add_to_diagonal(last, n, through_trace)
        symmetric_part(out[k], last, n, size ** (power - 1 if len(G) else power))
        if not math.isfinite(inner_product(last, last, n)):  # it may have spread to the padding
            refused[0] = True
            return


def iterate(
    A: Tensor,
    G: Tensor | None,
    slack: float,
    require: str,
    inverse: bool,
    method: str,
    steps: int | None,
    tolerance: float,
) -> Tensor | None:
    if not is_small(A):
        return None
    batch, eps = as_symmetric_batch(A), torch.finfo(A.dtype).eps
    (count, n, _), checks = batch.shape, (slack, underflow(A), eps, require == "definite")
    if steps is None:
        conditions = np.zeros(count)
        _conditions(workers_for(count, n, 8), (batch,), checks, (conditions,))
        if math.isnan(condition := float(conditions.max())):
            return None
        weights = converging_weights(method, condition, tolerance, eps)
    else:
        weights = [PUBLISHED_WEIGHTS[method]] * steps
    if G is not None and (method == "halley" or not has_dense_gradient(weights)):
        return None
    inputs = batch, batch[:0] if G is None else as_symmetric_batch(G), np.array(weights)
    out, refused = np.empty_like(batch), np.zeros(1, np.bool_)
    _iterate(
        workers_for(count, n, 6 * len(weights)), inputs, (*checks, inverse, steps is None), (out, refused)
    )
    return None if refused[0] else torch.from_numpy(out.reshape(A.shape))

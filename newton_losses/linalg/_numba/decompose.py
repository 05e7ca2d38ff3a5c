"""The eigendecomposition of matrices that pass its checks and are not graded."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, count_workers, inline, jit, tasks_of
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import WIDTH, constant, lane, with_lane, zeros
from .._symmetric import rounding, underflow
from .._torch_eigh import in_rows
from .eigensolver import solve, workspace
from .matrices import as_symmetric_batch, is_graded, symmetrise

_LARGEST_IN_LANES = 256
_REQUIREMENTS = ("symmetric", "semidefinite", "definite")

Options = tuple[float, float, float, int]  # slack, rounding, underflow, and an index of `_REQUIREMENTS`


@inline
def _is_as_required(values: Array, floors: Array, k: int, options: Options) -> bool:
    """Also writes the floors of matrix k."""
    (slack, rounding, underflow, required), least, most = options, values[k, 0], values[k, -1]
    for i in range(values.shape[1]):
        floors[k, i] = max(rounding * max(-least, most), underflow)
    return required == 0 or (least >= -slack * most - underflow if required == 1 else least > floors[k, 0])


@Kernel
def _in_lanes(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (A,), (values, rows, floors, refused) = inputs, outputs
    (count, n, width), zero = rows.shape, constant(A, 0)
    a, vectors, rotations = workspace(n, zero)
    matrix, scales, order = zeros((n, n), A[0, 0, 0]), zeros(WIDTH, 0.0), zeros(n, 0)
    for group in tasks_of(worker, workers, -(-count // WIDTH)):
        first = group * WIDTH
        for at in range(WIDTH):
            largest = symmetrise(matrix, A[min(first + at, count - 1)], options[0])
            if math.isnan(largest) or is_graded(matrix) or refused[0]:
                refused[0] = True
                return
            scales[at] = math.ldexp(0.5, max(math.frexp(largest)[1], -1000))  # a power of two rounds nothing
            factor = 1 / scales[at]
            for i in range(n):
                for j in range(max(i, 0), n):
                    a[i, j] = with_lane(a[i, j], at, matrix[i, j] * factor)
        good = solve(a, vectors, rotations, width, zero)
        for at in range(min(WIDTH, count - first)):
            for i in range(n):  # an insertion sort
                j = i
                while j > 0 and lane(vectors[0, order[j - 1]], at) > lane(vectors[0, i], at):
                    order[j] = order[j - 1]
                    j -= 1
                order[j] = i
            for i in range(n):
                source = order[i]
                values[first + at, i] = lane(vectors[0, source], at) * scales[at]
                for j in range(width):
                    rows[first + at, i, j] = lane(a[source, j], at)
            good &= _is_as_required(values, floors, first + at, options)
        if not good:
            refused[0] = True


@jit
def _admit_all(out: Array, A: Array, slack: float) -> bool:
    refused = False
    for k in range(len(A)):
        refused |= math.isnan(symmetrise(out[k], A[k], slack)) or is_graded(A[k])
    return not refused


@jit
def _all_are_as_required(values: Array, floors: Array, options: Options) -> bool:
    good = True
    for k in range(len(values)):
        good &= _is_as_required(values, floors, k, options)
    return good


def decompose(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor, Tensor] | None:
    batch, shape = as_symmetric_batch(A), tuple(A.shape)[:-1]
    count, n, _ = batch.shape
    options = slack, rounding(A), underflow(A), _REQUIREMENTS.index(require)
    floors = np.empty((count, n), batch.dtype)
    if count >= 4 and n <= min((20 if vectors else 30) * count, _LARGEST_IN_LANES):
        width, refused = n if vectors else 0, np.zeros(1, np.bool_)
        outputs = np.empty_like(floors), np.empty((count, n, width), batch.dtype), floors, refused
        workers = count_workers(-(-count // WIDTH), count * n * n * (n + 50) * 1e-4)
        _in_lanes(workers, (batch,), options, outputs)
        if refused[0]:
            return None
        values, rows = (
            torch.from_numpy(outputs[0].reshape(shape)),
            torch.from_numpy(outputs[1].reshape(*shape, width)),
        )
    else:
        symmetric = np.empty_like(batch)
        if not _admit_all(symmetric, batch, slack):
            return None
        values, rows = in_rows(torch.from_numpy(symmetric.reshape(*shape, n)), vectors)
        if not _all_are_as_required(values.numpy().reshape(count, n), floors, options):
            return None
    return values, rows, torch.from_numpy(floors.reshape(shape))

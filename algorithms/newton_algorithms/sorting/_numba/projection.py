"""Projection onto the permutahedron, by pooling adjacent violators."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, count_workers, helper, jit, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.lanes import zeros

from .._methods import Projection
from .order import argsort, fill_padding

# Whether to sort rather than weigh, 1/τ, and whether that is multiplied by each list's length.
Options = tuple[bool, float, bool]


@helper
def _pool(excess: Array, count: int, starts: Array, sums: Array) -> np.intp:
    """Split `excess` into the blocks of its rising isotonic regression. Returns how many there are."""
    blocks, one = np.uintp(0), np.uintp(1)
    for q in range(count):
        start, total = np.intp(q), excess[q]
        while blocks and sums[blocks - one] * (q + 1 - start) > total * (start - starts[blocks - one]):
            blocks -= one
            start, total = starts[blocks], total + sums[blocks]
        starts[blocks], sums[blocks] = start, total
        blocks += one
    starts[blocks] = count
    return np.intp(blocks)


@jit
def _find_blocks(excess: Array, counts: Array, firsts: Array) -> None:
    """Write the first position of each position's block."""
    starts, sums = zeros(excess.shape[1] + 1, 0), zeros(excess.shape[1], 0.0)
    for i in range(len(excess)):
        for block in range(_pool(excess[i], counts[i], starts, sums)):
            for q in range(starts[block], starts[block + 1]):
                firsts[i, q] = starts[block]


@Kernel
def _forward(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (x, order, counts, weights), (sorting, steepness, per_item), (out, starts) = inputs, options, outputs
    n = x.shape[1]
    excess, vertex, sums = zeros(n, 0.0), zeros(n, 0.0), zeros(n, 0.0)
    for i in tasks_of(worker, workers, len(x)):
        row, rate = i if len(weights) > 1 else 0, steepness * (counts[i] if per_item else 1)
        for q in range(counts[i]):
            value = np.float64(x[i, order[i, q]])
            vertex[q] = value if sorting else weights[row, q]
            excess[q] = (q if sorting else value) * rate - vertex[q]
        for block in range(_pool(excess, counts[i], starts[i], sums)):
            start, end = np.uintp(starts[i, block]), np.uintp(starts[i, block + 1])
            mean = sums[block] / (end - start)
            for q in range(start, end):
                out[i, q if sorting else order[i, q]] = vertex[q] + (excess[q] - mean)


@Kernel
def _backward(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (cotangent, order, counts, _), (sorting, steepness, per_item), (out, starts) = inputs, options, outputs
    for i in tasks_of(worker, workers, len(out)):
        block, rate = 0, steepness * (counts[i] if per_item else 1)
        while starts[i, block] < counts[i]:
            start, end, total = np.uintp(starts[i, block]), np.uintp(starts[i, block + 1]), 0.0
            for q in range(start, end):
                total += cotangent[i, q if sorting else order[i, q]]
            mean = total / (end - start)
            for q in range(start, end):
                out[i, order[i, q]] = mean if sorting else (cotangent[i, order[i, q]] - mean) * rate
            block += 1


def operate(method: Projection, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised:
    scores, counts, (batch, n) = as_array(x), count.numpy().ravel(), x.shape
    inputs = argsort(fill_padding(scores, counts)), counts, as_array(weights[0]) if weights else scores
    options = operation == "sort", 1 / method.temperature, method.per_item
    starts = np.empty((batch, n + 1), np.intp)

    def run(kernel: Kernel, source: Array, nanoseconds_per_item: float) -> Tensor:
        out = np.zeros(source.shape, scores.dtype)
        workers = count_workers(batch, source.size * nanoseconds_per_item / 1000)
        kernel(workers, (source, *inputs), options, (out, starts))
        return torch.from_numpy(out)

    return run(_forward, scores, 10), lambda cotangent: run(_backward, as_array(cotangent), 3)


def blocks(excess: Tensor, count: Tensor) -> Tensor:
    rows = as_array(excess).astype(np.float64, copy=False).reshape(-1, excess.shape[-1])
    firsts = np.tile(np.arange(rows.shape[1]), (len(rows), 1))
    _find_blocks(rows, as_array(count).ravel(), firsts)
    return torch.from_numpy(firsts.reshape(excess.shape))

"""Projection onto the permutahedron, by pooling adjacent violators."""

from typing import Any

import numpy as np
from numba import prange

from ..._jit import Kernel, jit
from ..._lanes.elementary import helper
from ..._lanes.vector import zeros


@helper
def _pool(excess: Any, count: int, starts: Any, sums: Any) -> Any:
    """Split `excess` into the blocks of its rising isotonic regression. Returns how many there are."""
    blocks = np.uintp(0)
    for q in range(count):
        start, total = np.intp(q), excess[q]
        while blocks and sums[blocks - np.uintp(1)] * (q + 1 - start) > total * (
            start - starts[blocks - np.uintp(1)]
        ):
            blocks -= np.uintp(1)
            start, total = starts[blocks], total + sums[blocks]
        starts[blocks], sums[blocks] = start, total
        blocks += np.uintp(1)
    starts[blocks] = count
    return np.intp(blocks)


@jit()
def find_blocks(excess: Any, counts: Any, firsts: Any) -> None:
    """Write the first position of each position's block."""
    starts, sums = zeros(excess.shape[1] + 1, 0), zeros(excess.shape[1], 0.0)
    for i in range(len(excess)):
        for block in range(_pool(excess[i], counts[i], starts, sums)):
            for q in range(starts[block], starts[block + 1]):
                firsts[i, q] = starts[block]


@helper
def _rate(steepness: tuple[float, bool], count: int) -> float:
    rate, per_item = steepness
    return rate * count if per_item else rate


@jit()
def _forward(first: int, stop: int, lists: Any, sorting: bool, steepness: Any, out: Any) -> None:
    x, order, counts, weights, starts = lists
    n = x.shape[1]
    excess, vertex, sums = zeros(n, 0.0), zeros(n, 0.0), zeros(n, 0.0)
    for i in range(first, stop):
        row, rate = i if len(weights) > 1 else 0, _rate(steepness, counts[i])
        for q in range(counts[i]):
            value = np.float64(x[i, order[i, q]])
            vertex[q] = value if sorting else weights[row, q]
            excess[q] = (q if sorting else value) * rate - vertex[q]
        for block in range(_pool(excess, counts[i], starts[i], sums)):
            start, end = np.uintp(starts[i, block]), np.uintp(starts[i, block + 1])
            mean = sums[block] / (end - start)
            for q in range(start, end):
                out[i, q if sorting else order[i, q]] = vertex[q] + (excess[q] - mean)


@jit()
def _backward(first: int, stop: int, lists: Any, sorting: bool, steepness: Any, out: Any) -> None:
    cotangent, order, counts, _, starts = lists
    for i in range(first, stop):
        block, rate = 0, _rate(steepness, counts[i])
        while starts[i, block] < counts[i]:
            start, end, total = np.uintp(starts[i, block]), np.uintp(starts[i, block + 1]), 0.0
            for q in range(start, end):
                total += cotangent[i, q if sorting else order[i, q]]
            mean = total / (end - start)
            for q in range(start, end):
                out[i, order[i, q]] = mean if sorting else (cotangent[i, order[i, q]] - mean) * rate
            block += 1


@Kernel
def project(
    workers: int, backward: bool, x: Any, order: Any, counts: Any, weights: Any, starts: Any,
    sorting: bool, steepness: float, per_item: bool, out: Any,
) -> None:  # fmt: skip
    """Forward, fills `starts` and the projection. Backward, reads `starts` and takes a cotangent for `x`."""
    for worker in prange(workers):
        first, stop = np.intp(worker) * len(x) // workers, (np.intp(worker) + 1) * len(x) // workers
        lists = (x, order, counts, weights, starts)
        if backward:
            _backward(first, stop, lists, sorting, (steepness, per_item), out)
        else:
            _forward(first, stop, lists, sorting, (steepness, per_item), out)

"""The normalisation layers' passes over their samples, a block at a time so that it stays in the cache.

Samples come as (N, C, positions). A block holds one sample in each row, whatever their layout.
"""

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import Kernel, count_workers, helper, inline, tasks_of
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import WIDTH, constant, lane, zeros
from .matrices import borrowed, in_lanes
from .products import multiply_corners
from .transpose import transpose

_BLOCK = 128


@inline
def _new_block(x: Array) -> Array:
    lanes = -(-x.shape[1] // WIDTH) | 1  # an odd number, so that rows fall in different cache sets
    return zeros((min(_BLOCK, len(x) * x.shape[2]), lanes * WIDTH), x[0, 0, 0])


@helper
def _move(block: Array, x: Array, task: int, store: bool) -> int:
    """Copy this task's samples into the block, or `store` them back. Returns their number."""
    block, x = borrowed(block), borrowed(x)
    (count, channels, positions), first, done = x.shape, max(task * _BLOCK, 0), 0
    size = min(_BLOCK, count * positions - first)
    if positions == 1:
        for s in range(size):
            if store:
                for c in range(channels):
                    x[first + s, c, 0] = block[s, c]
            else:
                for c in range(channels):
                    block[s, c] = x[first + s, c, 0]
        return size
    while done < size:
        image, position = divmod(first + done, positions)
        length = min(size - done, positions - position)
        if store:
            transpose(x[image, :, position:], block[done:], length, channels)
        else:
            transpose(block[done:], x[image, :, position:], channels, length)
        done += length
    return size


@helper
def _load_shifted(block: Array, x: Array, task: int, shift: Array) -> int:
    size = _move(block, x, task, False)
    for s in range(size):
        for c in range(len(shift)):
            block[s, c] -= shift[c]
    return size


@helper
def _add_moments(sums: Array, products: Array, left: Array, right: Array, size: int, scratch: Array) -> None:
    left, right, (groups, d, _) = borrowed(left), borrowed(right), products.shape
    for b in range(-(-len(sums) // WIDTH)):
        total = constant(left, 0)
        for s in range(size):
            total += in_lanes(left)[s, b]
        for at in range(min(WIDTH, len(sums) - b * WIDTH)):
            sums[b * WIDTH + at] += lane(total, at)
    for g in range(groups):
        multiply_corners(scratch, left[:, g * d :].T, right[:, g * d :], d, size, d, False)
        for i in range(d):
            for j in range(d):
                products[g, i, j] += scratch[i, j]


@Kernel
def _moments(worker: int, workers: int, inputs: Arrays, options: tuple[int, bool], outputs: Arrays) -> None:
    (G, x, shift), (tasks, same), (sums, products) = inputs, options, outputs
    right, scratch = _new_block(x), zeros(products.shape[2:], x[0, 0, 0])
    left = right if same else _new_block(x)
    for task in tasks_of(worker, workers, tasks):
        size = _load_shifted(right, x, task, shift)
        if not same:
            _move(left, G, task, False)
        _add_moments(sums[worker], products[worker], left, right, size, scratch)


@helper
def _add_products(out: Array, block: Array, matrices: Array, size: int, add: bool) -> None:
    out, block, matrices, (groups, d, _) = borrowed(out), borrowed(block), borrowed(matrices), matrices.shape
    for g in range(groups):
        multiply_corners(out[:, g * d :], block[:, g * d :], matrices[g], size, d, d, add)


@Kernel
def _affine(worker: int, workers: int, inputs: Arrays, options: tuple[int], outputs: Arrays) -> None:
    (G, x, shift, matrices, offset), (tasks,), (out,) = inputs, options, outputs
    block, result = _new_block(x), _new_block(x)
    for task in tasks_of(worker, workers, tasks):
        size = _load_shifted(block, x, task, shift)
        _add_products(result, block, matrices[0], size, False)
        if len(matrices) > 1:
            _move(block, G, task, False)
            _add_products(result, block, matrices[1], size, True)
        for s in range(size):
            for c in range(len(offset)):
                result[s, c] += offset[c]
        _move(result, out, task, True)


def as_samples(x: Tensor, channels_last: bool) -> Array:
    array = x.numpy(force=True)
    if channels_last:
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)).reshape(-1, array.shape[1], 1)
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1)


def from_samples(samples: Array, shape: torch.Size, channels_last: bool) -> Tensor:
    if channels_last:
        return torch.from_numpy(np.moveaxis(samples.reshape(shape[0], *shape[2:], shape[1]), -1, 1))
    return torch.from_numpy(samples.reshape(shape))


def _plan(x: Array, d: int) -> tuple[int, int]:
    """The numbers of tasks and of workers."""
    tasks = -(-len(x) * x.shape[2] // _BLOCK)
    return tasks, count_workers(tasks, x.size * (d + 40) * 1e-5)


def moments(G: Array, x: Array, shift: Array, d: int) -> tuple[Array, Array]:
    """Σ g, and Σ g (x − shift)ᵀ in groups of d channels, in float64. If `G` is `x`, it is shifted too."""
    (tasks, workers), channels = _plan(x, d), x.shape[1]
    sums, products = np.zeros((workers, channels)), np.zeros((workers, channels // d, d, d))
    _moments(workers, (G, x, shift), (tasks, G is x), (sums, products))
    for worker in range(1, workers):
        sums[0] += sums[worker]
        products[0] += products[worker]
    return sums[0].reshape(-1, d), products[0]


def affine(G: Array, x: Array, shift: Array, matrices: Array, offset: Array) -> Array:
    """(x − shift)ᵀ matrices[0] + offset in each group, plus gᵀ matrices[1] if that is there."""
    (tasks, workers), out = _plan(x, matrices.shape[-1]), np.empty_like(x)
    _affine(workers, (G, x, shift, matrices, offset), (tasks,), (out,))
    return out

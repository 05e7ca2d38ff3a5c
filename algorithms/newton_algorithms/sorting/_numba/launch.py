"""Launches the kernels of the methods that have a matrix, and turns their arrays into tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array
from newton_losses._core.simd import Array

from .._memory import check_memory
from .._methods import Method
from .._padding import Lists
from .lists import item_weights, read_labels

OPERATIONS = {name: code for code, name in enumerate(("matrix", "sort", "expectation", "log_top"))}
MATRIX, SORT, EXPECTATION, LOG_TOP = OPERATIONS.values()

# From a method, its lists, how many columns each carries, and whether exponents are extended:
# the number of workers, and the kernel's options.
Plan = Callable[[Any, Array, int, bool], tuple[int, tuple]]


def operate(
    kernel: Kernel, plan: Plan, method: Method, operation: str, x: Tensor, count: Tensor, *weights: Tensor
) -> Linearised:
    """The kernel's cotangent and output are (list, row, item). Given a cotangent, it writes the gradient."""
    scores, (batch, n), extended = as_array(x), x.shape, operation == "log_top"
    rows, dtype = n if operation == "matrix" else 1, np.float64 if extended else scores.dtype
    workers, options = plan(method, scores, rows, extended)
    options, saved = (OPERATIONS[operation], *options), np.empty((batch, 2, n), dtype)
    rank_weights = as_array(weights[0]) if weights else scores
    lists = scores.astype(dtype, copy=False), count.numpy(), rank_weights.astype(dtype, copy=False)

    def run(cotangent: Array, shape: tuple[int, ...]) -> Tensor:
        out = np.zeros(shape, dtype)
        kernel(workers, (*lists, cotangent.reshape(-1, rows, n)), options, (out.reshape(batch, -1, n), saved))
        return torch.from_numpy(out.astype(scores.dtype, copy=False))

    result = run(lists[0][:0], (batch, n, n) if operation == "matrix" else (batch, n))
    return result, lambda cotangent: run(as_array(cotangent).astype(dtype, copy=False), (batch, n))


def ranking_loss(
    kernel: Kernel, plan: Plan, method: Method, lists: Lists, gradient: bool, scale: float, *weights: Tensor
) -> tuple:
    """With weights for the items it has no Hessian."""
    (scores, labels, mask), (batch, n) = lists, lists[0].shape
    check_memory(method, "loss", scores, fused=True)
    counts = np.empty(batch, np.int64)
    arrays = scores.numpy(force=True).copy(), *read_labels(labels, mask), counts, item_weights(weights, batch)

    def run(inputs: tuple[Array, ...], m: int, extended: bool = False) -> tuple[Array, Array, Array]:
        """The losses, their gradients, and an m×m matrix that plus its transpose is Σ wH."""
        workers, options = plan(method, inputs[0], n + m * n, extended)
        x = inputs[0].astype(np.float64) if extended else inputs[0]
        losses, gradients = np.empty(len(x), x.dtype), np.zeros(x.shape, x.dtype)
        halves = np.zeros((workers, m, m))
        kernel(workers, (x, *inputs[1:]), (gradient, scale, *options), (losses, gradients, halves))
        if not extended and not math.isfinite(losses[losses.argmax()]) and (lost := np.isinf(losses)).any():
            losses[lost], gradients[lost], redone = run(tuple(array[lost] for array in inputs), m, True)
            halves[0] += redone.sum(0)
        return losses, gradients, halves

    def hessian_sum(weights: Tensor) -> Tensor:
        check_memory(method, "hessian", scores, fused=True)
        inputs = (*arrays, as_array(weights).astype(np.float64))
        chosen = inputs[-1].nonzero()[0]
        half = run(tuple(array[chosen] for array in inputs), n)[2].sum(0) if len(chosen) else np.zeros((n, n))
        return torch.from_numpy((half + half.T).astype(losses.dtype))

    losses, gradients, _ = run((*arrays, np.empty(batch)), 0)
    hessians = None if weights else hessian_sum
    return torch.from_numpy(losses), torch.from_numpy(gradients), hessians, torch.from_numpy(counts)

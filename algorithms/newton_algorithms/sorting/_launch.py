"""Hands tensors to the kernels, and their results back."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._dispatch import Linearised
from .._lanes.vector import WIDTH
from ._kernels.comparators import CODES
from ._kernels.network_loss import network_loss
from ._kernels.network_operators import network_operator
from ._kernels.operations import OPERATIONS
from ._kernels.projection import project
from ._kernels.softmax_loss import softmax_loss
from ._kernels.softmax_operators import softmax_operator
from ._methods import Method
from ._networks import Network
from ._projection import Projection
from ._softmax import GROWTH
from ._wiring import comparator_table

_SPARE_BITS = 29  # of the mantissa, in a float32 that was widened


def _array(x: Tensor, dtype: Any = None) -> np.ndarray:
    return np.ascontiguousarray(x.numpy(force=True), dtype)


def _bounded(method: Method, scores: Tensor) -> np.ndarray:
    x = _array(scores)
    if isinstance(method, Network) and not abs(x).max() <= (limit := method.limit(scores.dtype)):
        return np.where(np.isinf(x), x, x.clip(-limit, limit))
    return x


def _plan(method: Method, batch: int, n: int, columns: int, wide: bool) -> tuple[int, tuple[Any, ...], float]:
    """How many workers to use, the kernel's own arguments, and roughly its microseconds."""
    threads, steepness = torch.get_num_threads(), 1 / method.temperature
    if isinstance(method, Network):
        wiring, blocks = comparator_table(method.name, n), -(-batch // WIDTH)
        options: tuple[Any, ...] = (wiring, CODES[method.distribution], steepness, wide or None)
        workers, microseconds = min(threads, blocks), blocks * len(wiring) * (0.02 + 0.004 * columns)
    else:
        options = (GROWTH[method.name], steepness)
        workers, microseconds = min(threads, batch), batch * n * max(n, columns) * 0.004
    return workers, options, microseconds * (workers > 1)


class LabelledLists(NamedTuple):
    """Copies of a loss's arguments, each (B, n), so that a Hessian asked for later sees the same numbers."""

    scores: np.ndarray
    labels: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, method: Method, scores: Tensor, labels: Tensor, mask: Tensor | None) -> "LabelledLists":
        shape = (-1, scores.shape[-1])
        x = _bounded(method, scores).copy().reshape(shape)
        grades = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
        real = np.ones(x.shape, np.bool_) if mask is None else mask.numpy().copy().reshape(shape)
        return cls(x, grades.astype(np.float64, order="C").reshape(shape), real)


def ranking_loss(
    method: Method,
    lists: LabelledLists,
    gradient: bool,
    weights: np.ndarray | None = None,
    wide: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The losses; if asked, their gradients; given weights, a matrix that plus its transpose is Σ wH."""
    (batch, n), dtype = lists.scores.shape, lists.scores.dtype
    m = 0 if weights is None else n
    workers, options, microseconds = _plan(method, batch, n, n + m * n, wide)
    losses, gradients = np.empty(batch, dtype), np.zeros((batch * gradient, n), dtype)
    halves = np.zeros((workers, m, m))
    kernel = network_loss if isinstance(method, Network) else softmax_loss
    kernel(
        *lists,
        np.empty(0) if weights is None else weights,
        losses,
        gradients,
        halves,
        *options,
        microseconds=microseconds,
    )
    half = halves.sum(0) if m else halves
    if wide or math.isfinite(losses.max()):
        return losses, gradients, half
    if gradient:
        gradients[np.isnan(losses)[:, None] & lists.mask] = np.nan
    if isinstance(method, Network) and (lost := np.isinf(losses)).any():
        again = LabelledLists(lists.scores[lost].astype(np.float64), lists.labels[lost], lists.mask[lost])
        redone = ranking_loss(method, again, gradient, None if weights is None else weights[lost], wide=True)
        losses[lost] = redone[0]
        if gradient:
            gradients[lost] = redone[1]
        half = half + redone[2] if m else half
    return losses, gradients, half


def _argsort(rows: np.ndarray) -> np.ndarray:
    """The order of each row's finite numbers. The places after them hold no valid index."""
    if rows.dtype != np.float32 or rows.shape[1] > 2**_SPARE_BITS:
        return rows.argsort(1).view(np.uint64)
    keys = rows.astype(np.float64)  # sorting is faster than argsort, so the index rides in the spare bits
    bits = keys.view(np.uint64)
    bits |= np.arange(rows.shape[1], dtype=np.uint64)
    keys.sort(1)
    bits &= 2**_SPARE_BITS - 1
    return bits


def _projection(
    method: Projection, operation: str, x: np.ndarray, counts: np.ndarray, weights: Any
) -> Linearised:
    batch, n = x.shape
    keys = x if counts.min() == n else np.where(np.arange(n) < counts[:, None], x, np.inf)
    order, starts = _argsort(keys), np.empty((batch, n + 1), np.intp)
    workers = min(torch.get_num_threads(), batch)

    def run(source: np.ndarray, backward: bool) -> Tensor:
        out = np.zeros(x.shape, x.dtype)
        project(
            workers, backward, source, order, counts, weights, starts, operation == "sort",
            1 / method.temperature, out, microseconds=x.size * (0.003 if backward else 0.01) * (workers > 1),
        )  # fmt: skip
        return torch.from_numpy(out)

    return run(x, False), lambda cotangent: run(_array(cotangent), True)


def operate(
    method: Method, operation: str, lists: Tensor, count: Tensor | None, weights: Tensor | None = None
) -> Linearised:
    """An operation of a method. Without a `count`, lists are full. `weights` may be one row for all."""
    wide = operation == "log_spread"
    x = _bounded(method, lists)
    x, dtype = x.astype(np.float64) if wide else x, x.dtype
    batch, n = x.shape
    counts = np.full(batch, n) if count is None else _array(count).reshape(batch)
    rows = x[:0] if weights is None else _array(weights, x.dtype).reshape(-1, n)
    if isinstance(method, Projection):
        return _projection(method, operation, x, counts, rows)
    height = n if operation == "matrix" else 1
    workers, options, microseconds = _plan(method, batch, n, height, wide)
    kernel = network_operator if isinstance(method, Network) else softmax_operator
    inputs = (workers, OPERATIONS[operation], x.reshape(batch, 1, n), counts, rows.reshape(-1, 1, n))

    def run(cotangent: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        out = np.zeros(shape, x.dtype)
        cotangent = cotangent if cotangent.ndim == 3 else cotangent.reshape(-1, 1, n)
        kernel(*inputs, cotangent, out.reshape(batch, -1, n), *options, microseconds=microseconds)
        return out

    def as_tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(dtype, copy=False))

    if isinstance(method, Network) or operation != "spread":
        result = run(x[:0], (batch, n, n) if operation == "matrix" else x.shape)
        return as_tensor(result), lambda cotangent: as_tensor(run(_array(cotangent, x.dtype), x.shape))
    sums, masses = run(x[:0], (batch, 2, n)).swapaxes(0, 1)
    masses[masses == 0] = 1  # padding

    def pull_back(cotangent: Tensor) -> Tensor:
        both = np.empty((batch, 2, n), dtype)
        both[:, 0] = by_sum = cotangent.numpy(force=True) / masses
        both[:, 1] = by_sum * sums / -masses
        return as_tensor(run(both, x.shape))

    return as_tensor(sums / masses), pull_back

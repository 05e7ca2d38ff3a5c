"""Hands finite lists to the operators' kernels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._kernels.network_operators import network_operator
from ._kernels.operations import OPERATIONS
from ._kernels.packing import move
from ._kernels.projection import project
from ._kernels.softmax_operators import softmax_operator
from ._launch import as_array, bounded, plan
from ._methods import Method
from ._networks import Network
from ._projection import Projection

_SPARE_BITS = 29  # of the mantissa, in a float32 that was widened

# A result, and the function from its cotangent to the gradient.
_Linearised = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]


class Packed(NamedTuple):
    """Copies of lists (B, n), each with its `counts` real items first. Without a mask, all are real."""

    x: np.ndarray
    counts: np.ndarray
    mask: np.ndarray | None

    def moved(self, array: np.ndarray, to_front: bool) -> np.ndarray:
        if self.mask is None:
            return array
        out, shape = np.zeros(array.shape, array.dtype), (len(array), -1, array.shape[-1])
        move(array.reshape(shape), self.mask, to_front, out.reshape(shape), self.counts)
        return out


def pack(method: Method, scores: Tensor, mask: Tensor | None) -> Packed | None:
    """None unless the scores of all real items are finite."""
    x = as_array(scores).reshape(-1, scores.shape[-1])
    counts, real = np.empty(len(x), np.intp), None if mask is None else mask.numpy().copy().reshape(x.shape)
    counts.fill(x.shape[1])
    x, finite = bounded(method, x if real is None else Packed(x, counts, real).moved(x, True))
    return Packed(x, counts, real) if finite else None


def operate(method: Method, operation: str, lists: Packed, weights: np.ndarray) -> _Linearised:
    """An operation of a method. `weights` has a row for each list, one for all, or none."""
    if isinstance(method, Projection):
        result, pull_back = _projection(method, operation, lists, weights)
    else:
        result, pull_back = _mixture(method, operation, lists, weights)
    if lists.mask is None:
        return result, pull_back
    if operation == "sort":
        return result, lambda cotangent: lists.moved(pull_back(cotangent), False)
    return lists.moved(result, False), lambda by: lists.moved(pull_back(lists.moved(by, True)), False)


def _mixture(method: Method, operation: str, lists: Packed, weights: np.ndarray) -> _Linearised:
    (batch, n), dtype, wide = lists.x.shape, lists.x.dtype, operation == "log_spread"
    x, weights = (lists.x.astype(np.float64), weights.astype(np.float64)) if wide else (lists.x, weights)
    x, square = x.reshape(batch, 1, n), operation == "matrix"
    workers, options, microseconds = plan(method, batch, n, n if square else 1, wide)
    inputs = (workers, OPERATIONS[operation], x, lists.counts, weights.reshape(-1, 1, n))
    kernel = network_operator
    if not isinstance(method, Network):
        kernel, options = softmax_operator, (*options, np.empty((batch, 2, n), dtype))

    def run(cotangent: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        out = np.zeros(shape, x.dtype)
        kernel(*inputs, cotangent, out.reshape(batch, -1, n), *options, microseconds=microseconds)
        return out.astype(dtype) if wide else out

    result = run(x[:0], (batch, n, n) if square else (batch, n))
    return result, lambda by: run(by.astype(x.dtype, copy=False).reshape(batch, -1, n), (batch, n))


def _argsort(rows: np.ndarray) -> np.ndarray:
    """The order of each row's finite numbers. The places after them hold no valid index."""
    if rows.dtype != np.float32 or rows.size < 256 or rows.shape[1] > 2**_SPARE_BITS:
        return rows.argsort(1).view(np.uint64)
    keys = rows.astype(np.float64)  # sorting is faster than argsort, so the index rides in the spare bits
    bits = keys.view(np.uint64)
    bits |= np.arange(rows.shape[1], dtype=np.uint64)
    keys.sort(1)
    bits &= 2**_SPARE_BITS - 1
    return bits


def _projection(method: Projection, operation: str, lists: Packed, weights: np.ndarray) -> _Linearised:
    x, counts, mask = lists
    batch, n = x.shape
    order = _argsort(x if mask is None else np.where(np.arange(n) < counts[:, None], x, np.inf))
    starts, workers = np.empty((batch, n + 1), np.intp), min(torch.get_num_threads(), batch)

    def run(source: np.ndarray, backward: bool) -> np.ndarray:
        out = np.zeros(x.shape, x.dtype)
        project(
            workers, backward, source, order, counts, weights, starts, operation == "sort",
            1 / method.temperature, method.per_item, out,
            microseconds=x.size * (0.003 if backward else 0.01) * (workers > 1),
        )  # fmt: skip
        return out

    return run(x, False), lambda cotangent: run(cotangent, True)

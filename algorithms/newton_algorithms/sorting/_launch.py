"""Reads tensors for the kernels, plans their work, and launches the ranking loss's."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._lanes.vector import WIDTH
from ._kernels.comparators import CODES
from ._kernels.network_loss import network_loss
from ._kernels.packing import bound
from ._kernels.softmax_loss import softmax_loss
from ._methods import Method
from ._networks import Network
from ._softmax import GROWTH
from ._wiring import comparator_table


def as_array(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.numpy(force=True))


def bounded(method: Method, x: np.ndarray) -> tuple[np.ndarray, bool]:
    """A copy of `x` within the method's limit, and whether it is all finite."""
    out, dtype = np.empty(x.shape, x.dtype), torch.float32 if x.itemsize == 4 else torch.float64
    return out, bound(x, method.limit(dtype) if isinstance(method, Network) else math.inf, out)


def plan(method: Method, batch: int, n: int, columns: int, wide: bool) -> tuple[int, tuple[Any, ...], float]:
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


def read_labels(labels: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Copies (B, n) of the labels in float64, and of the mask."""
    grades = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    grades, real = grades.astype(np.float64, order="C"), np.empty(grades.shape, np.bool_)
    real[...] = True if mask is None else mask.numpy()
    return grades.reshape(-1, labels.shape[-1]), real.reshape(-1, labels.shape[-1])


class LabelledLists(NamedTuple):
    """Copies of a loss's arguments, each (B, n), so that a Hessian asked for later sees the same numbers."""

    scores: np.ndarray
    labels: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, method: Method, scores: Tensor, labels: Tensor, mask: Tensor | None) -> "LabelledLists":
        x = as_array(scores).reshape(-1, scores.shape[-1])
        return cls(bounded(method, x)[0], *read_labels(labels, mask))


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
    workers, options, microseconds = plan(method, batch, n, n + m * n, wide)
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

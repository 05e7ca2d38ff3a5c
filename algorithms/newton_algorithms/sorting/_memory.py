"""Refuses a request that cannot fit in memory, before anything is allocated."""

import functools
import os

import torch
from torch import Tensor

from .._dispatch import is_concrete
from .._lanes.vector import WIDTH
from ._methods import Method
from ._wiring import NETWORKS, depth

_ALWAYS_FITS = 2**16  # entries of the matrices P


@functools.cache
def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else torch.inf


def _numbers(name: str, operation: str, batch: int, n: int, fused: bool) -> int:
    """About how many numbers an operation and its gradient hold at once."""
    square = operation in ("matrix", "loss", "hessian")
    if name == "projection":
        return 8 * batch * n
    if not fused:
        return batch * n * (depth(name, n) * (5 * n if square else 20) if name in NETWORKS else 8 * n)
    results = 2 * batch * n * n if operation == "matrix" else 0
    directions = n if operation == "hessian" else 0
    if name not in NETWORKS:
        return results + torch.get_num_threads() * WIDTH * n * (12 + directions)
    workers = min(torch.get_num_threads(), -(-batch // WIDTH))
    return results + depth(name, n) * n * (8 + workers * WIDTH * (5 + directions))


def check_memory(method: Method, operation: str, x: Tensor, *, fused: bool) -> None:
    if x.numel() * x.shape[-1] < _ALWAYS_FITS or not is_concrete(x):
        return
    n = x.shape[-1]
    batch = x.numel() // n
    needed = _numbers(method.name, operation, batch, n, fused) * x.element_size()
    if needed < (capacity := _capacity(x.device)):
        return
    fitting = [
        f"method={name!r}"
        for name in ("bitonic", "soft_sort")
        if _numbers(name, operation, batch, n, fused) * x.element_size() < capacity / 2
    ]
    matrix_free = "method='projection'"
    if operation not in ("sort", "spread"):
        matrix_free += " with soft_sort, soft_rank, soft_topk, SpearmanLoss or NDCGLoss"
    raise MemoryError(
        f"{method.name!r} on {batch:,} × {n:,} items needs about {needed / 2**30:,.0f} GiB, "
        f"but {x.device} has {capacity / 2**30:,.0f} GiB; use {' or '.join([*fitting, matrix_free])}"
    )

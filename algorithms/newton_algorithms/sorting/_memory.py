"""Refuses a request that cannot fit in memory, before anything is allocated."""

import torch
from torch import Tensor

from newton_losses._core.torch_private import is_concrete

from ._methods import METHODS, Method, choose_method

_ALWAYS_FITS = 2**16  # entries of the matrices P
_WORTH_ASKING = 2**27  # bytes. Asking the system what is available takes a fraction of a millisecond


def _bytes(method: Method, operation: str, x: Tensor, fused: bool) -> int:
    """About how much an operation and its gradient hold at once."""
    batch, n = x.shape
    if not fused:
        return batch * method.footprint(operation, n) * x.element_size()
    results = 2 * batch * n * n if operation == "matrix" else 0
    # For each thread, a kernel keeps a few SIMD vectors for each item and layer, and n more for a Hessian.
    workers, vectors = min(torch.get_num_threads(), -(-batch // 8)), 6 + n * (operation == "hessian")
    return (results + workers * 8 * vectors * n * method.layers(n)) * x.element_size()


def check_memory(method: Method, operation: str, x: Tensor, *, fused: bool) -> None:
    if x.numel() * x.shape[1] < _ALWAYS_FITS or not is_concrete(x):
        return
    if (needed := _bytes(method, operation, x, fused)) < _WORTH_ASKING:
        return
    from ._available_memory import available_bytes  # few programs get here, so the others do not load psutil

    if needed < (capacity := available_bytes(x.device)):
        return
    advice = []
    for name in METHODS:
        other = choose_method(name, None, method.distribution)
        if not other.has_matrix and operation not in ("sort", "expectation", "rank"):
            advice.append(f"method={name!r} with soft_sort, soft_rank, soft_topk, SpearmanLoss or NDCGLoss")
        elif _bytes(other, operation, x, fused) < capacity / 2:
            advice.append(f"method={name!r}")
    raise MemoryError(
        f"{method.name!r} on {len(x):,} × {x.shape[1]:,} items needs about {needed / 2**30:,.1f} GiB, "
        f"but {capacity / 2**30:,.1f} GiB are available on {x.device}; "
        f"use {' or '.join(advice) or 'fewer lists'}"
    )

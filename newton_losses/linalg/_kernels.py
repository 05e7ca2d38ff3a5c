"""Lets a Numba kernel stand in for a definition in torch, where a call would be many small operations."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .._core.torch_private import is_concrete


def is_on_host(x: Tensor) -> bool:
    """Whether `x` holds numbers that a kernel can read now."""
    return x.is_cpu and is_concrete(x) and x.numel() > 0


def is_small(A: Tensor) -> bool:
    """Whether one thread for each matrix beats BLAS, which blocks for the caches and can share one matrix."""
    n = A.shape[-1]
    return n <= 128 or (n <= 256 and A.numel() >= torch.get_num_threads() * n * n)


@functools.cache
def kernels(module: str) -> Any:
    """This module of `_numba`, imported on first use so that importing the package does not load Numba."""
    return importlib.import_module(f"._numba.{module}", __package__)


def with_kernel[Definition: Callable[..., Any]](module: str) -> Callable[[Definition], Definition]:
    """First try the function of the same name in this module of `_numba`.

    It sees only eager calls on the CPU that autograd does not record. It returns None for whatever it leaves
    to the definition, and that includes all bad input.
    """

    def decorate(definition: Definition) -> Definition:
        name = definition.__name__.lstrip("_")

        @functools.wraps(definition)
        def function(*args: Any) -> Any:
            records = torch.is_grad_enabled()
            for x in args:
                if isinstance(x, Tensor) and (not is_on_host(x) or (records and x.requires_grad)):
                    return definition(*args)
            found = getattr(kernels(module), name)(*args)
            return definition(*args) if found is None else found

        return cast(Definition, function)

    return decorate

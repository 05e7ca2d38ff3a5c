"""Scalars that are Python floats on the CPU and stay tensors on other devices, and windows of them.

A float's arithmetic is a hundred times as fast as a tensor's, but reading one from a GPU stalls it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._core.precision import has_float64

Scalar = float | Tensor
Condition = bool | Tensor
# The latest values of a scalar, oldest first.
Window = tuple[float, ...] | Tensor

# Added to a non-negative divisor, so that 0/0 is 0.
TINY = 1e-300


def read(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu or not has_float64(value) else value.double()


def where(condition: Condition, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        if_true = torch.full_like(condition, if_true, dtype=torch.float64)
    return torch.where(condition, if_true, if_false)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return where(a < b, a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return where(a > b, a, b)


def magnitude(value: Scalar) -> Scalar:
    return value.abs() if isinstance(value, Tensor) else abs(value)


def nonzero_size(value: Scalar) -> Scalar:
    return where(value == 0, 1.0, value.abs()) if isinstance(value, Tensor) else abs(value) or 1.0


def is_finite(value: Scalar) -> Condition:
    # `isfinite` takes twice as many launches.
    return value.abs() < math.inf if isinstance(value, Tensor) else math.isfinite(value)


def as_tensor(values: Scalar | Window, device: torch.device | str) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device=device)


def beside(value: Scalar, other: Scalar) -> Scalar:
    """`value`, moved to where `other` is kept."""
    if not isinstance(value, Tensor):
        return value
    return value.to(other.device) if isinstance(other, Tensor) else value.item()


def push(window: Window, value: Scalar, condition: Condition) -> Window:
    """Where `condition` holds, drop the oldest value and add this one."""
    if not isinstance(condition, Tensor):
        values = tuple(window.tolist()) if isinstance(window, Tensor) else window
        return values[1:] + (float(value),) if condition else window  # noqa: RUF005 (unpacking is slower)
    window, value = as_tensor(window, condition.device), as_tensor(value, condition.device)
    return torch.where(condition, torch.cat([window[1:], value.view(1)]), window)

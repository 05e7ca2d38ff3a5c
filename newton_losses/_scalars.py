"""Scalars that are Python floats on the CPU and stay tensors on other devices.

A float's arithmetic is a hundred times as fast as a tensor's, but reading one from a GPU stalls it.
"""

import math
from typing import Any

import torch
from torch import Tensor

Scalar = float | Tensor

# Added to a non-negative divisor, so that 0/0 is 0.
TINY = 1e-300


def read(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu else value


def where(condition: bool | Tensor, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        if_true = torch.full_like(condition, if_true, dtype=torch.float64)
    return torch.where(condition, if_true, if_false)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return where(a < b, a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return where(a > b, a, b)


def is_finite(value: Scalar) -> bool | Tensor:
    return value.isfinite() if isinstance(value, Tensor) else math.isfinite(value)

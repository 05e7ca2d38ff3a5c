"""Checks and conventions that every function applies to its arguments."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def is_number(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def check_positive(name: str, value: Any) -> None:
    if not is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")


def check_nonnegative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0; got {value!r}")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_integer or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")


def check_real(name: str, x: object) -> None:
    if not isinstance(x, Tensor) or x.is_complex():
        raise TypeError(f"{name} must be a real torch.Tensor; got {getattr(x, 'dtype', type(x).__name__)}")


def check_shape(name: str, x: Tensor, shape: torch.Size) -> None:
    check_real(name, x)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(x.shape)}")


def promote(name: str, x: Tensor) -> tuple[Tensor, torch.dtype]:
    """Return `x` in the dtype to compute in (float32 or float64), and the dtype that results should have."""
    if isinstance(x, Tensor) and (dtype := x.dtype) in (torch.float32, torch.float64):
        return x, dtype
    check_real(name, x)
    if x.is_floating_point():
        return x.float(), x.dtype
    return x.double(), torch.get_default_dtype()  # float32 would merge large integers


def reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()

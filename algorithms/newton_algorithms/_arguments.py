"""Checks and conventions that every algorithm applies to its arguments."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")


def promote(name: str, x: Tensor) -> tuple[Tensor, torch.dtype]:
    """Return `x` in the dtype to compute in (float32 or float64), and the dtype that results should have."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    if x.dtype in (torch.float32, torch.float64):
        return x, x.dtype
    if x.is_complex():
        raise TypeError(f"{name} must be real; got {x.dtype}")
    if x.is_floating_point():
        return x.float(), x.dtype
    return x.double(), torch.get_default_dtype()  # float32 would merge large integers


def reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()

"""Keeps the precision that a computation needs, whatever the device and torch's settings."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .torch_private import constant_when_compiled

DEVICES_WITHOUT_FLOAT64 = {"mps"}


def has_float64(x: Tensor) -> bool:
    return x.is_cpu or x.device.type not in DEVICES_WITHOUT_FLOAT64


def to_float64(x: Tensor) -> Tensor:
    """On the host, if the device has no float64."""
    return x.double() if has_float64(x) else x.cpu().double()


def cast_like(x: Tensor, like: Tensor) -> Tensor:
    """`x.to(like)`, changing the dtype first, for a device that cannot take the one that `x` has."""
    # Compiled by torch 2.11, an autograd function that ends in a `to` with no effect gets a zero gradient.
    x = x if x.dtype == like.dtype else x.to(like.dtype)
    return x if x.device == like.device else x.to(like.device)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


@constant_when_compiled
def products_are_rounded(device_type: str) -> bool:
    """Whether torch may round the factors of a float32 product, as under TF32."""
    if device_type == "cuda":
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return device_type in ("cpu", "xpu") and torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")  # type: ignore[attr-defined]


def product(*factors: Tensor) -> Tensor:
    """The matrix product, from the left, with every digit of its factors. TF32 would keep only ten bits."""
    result, dtype = factors[0], factors[0].dtype
    widen = dtype == torch.float32 and products_are_rounded(result.device.type)
    for factor in factors[1:]:
        result = result.double() @ factor.double() if widen else result @ factor
    return result.float() if widen else result

"""A clamp for values that may well lie on a bound."""

import math

import torch
from torch import Tensor


def clamp_beyond(x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """`clamp`, with the slope 1 on the bounds themselves. From 2.14, torch's own has 0 there."""
    clamped = x.detach().clamp(low, high)
    return torch.where(clamped == x, x, clamped)

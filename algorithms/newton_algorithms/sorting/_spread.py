"""Default temperatures that follow each list's spread.

A spread is rounded to a tenth of an octave. The temperature is then constant near almost every list, so
gradients are exact without a term through it. Such a term would push a badly misplaced item further out.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import threshold

from newton_losses._core.torch_private import is_concrete

from .._backends import kernels

DEFAULT_STEEPNESS = 10.0  # an operator's 1/τ, for a normal list of unit deviation
LOG_QUARTILE_STEEPNESS = math.log2(1.349 * DEFAULT_STEEPNESS)  # 1.349 is that list's interquartile range
# Scores of this size stand in for masked ones, as −1e4 and −1e9 do, and say nothing about the others' scale.
SENTINEL = 9e3
LEAST_STEEPNESS = 2**LOG_QUARTILE_STEEPNESS / SENTINEL
# An untrained model lowers its loss by shrinking its scores, and would do so without end if the temperature
# followed them all the way. So a loss divides by this power of the deviation, from this deviation up.
DEVIATION_POWER = 0.75
LEAST_DEVIATION = 0.2


def default_steepness(values: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """An operator's 1/τ (B, 1), from the quartiles of sorted `values`, which an outlier cannot move."""
    places = torch.cat([stop.add(first, alpha=3), first.add(stop, alpha=3) - 1], 1) // 4
    low, high = values.gather(1, places.clamp(0, values.shape[1] - 1)).split(1, 1)
    steepness = torch.exp2(LOG_QUARTILE_STEEPNESS - (high - low).log2().round(decimals=1))
    return threshold(steepness, LEAST_STEEPNESS, DEFAULT_STEEPNESS).nan_to_num(*[DEFAULT_STEEPNESS] * 2)


def standardising_factor(x: Tensor, mask: Tensor | None) -> Tensor:
    """What a loss multiplies each list by (B, 1), from its standard deviation."""
    kernel = kernels("sorting", x.device.type).get("standardising_factor") if is_concrete(x) else None
    found = None if kernel is None else kernel(x, mask)
    return define_standardising_factor(x, mask) if found is None else found


def define_standardising_factor(x: Tensor, mask: Tensor | None) -> Tensor:
    x = x.detach()
    counted = x.abs() < SENTINEL if mask is None else (x.abs() < SENTINEL) & mask
    count = counted.sum(1, keepdim=True).clamp(min=1)
    centred = torch.where(counted, x - torch.where(counted, x, 0).sum(1, keepdim=True) / count, 0)
    deviation = (centred.square().sum(1, keepdim=True) / count).sqrt().clamp(min=LEAST_DEVIATION)
    return torch.exp2(-DEVIATION_POWER * deviation.log2().round(decimals=1))

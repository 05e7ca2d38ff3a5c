"""The distribution functions F of a comparator, and log F, each with full precision in the lower tail."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

PHI_OFFSET = 1e-10
LOG_ZERO = -1e30  # −inf would give NaN gradients


class Distribution(NamedTuple):
    cdf: Callable[[Tensor], Tensor]
    log_cdf: Callable[[Tensor], Tensor] | None = None  # None: the tail is too heavy to underflow


def _cauchy(v: Tensor) -> Tensor:
    return torch.atan2(torch.tensor(1.0), -v) / math.pi


def _gaussian(v: Tensor) -> Tensor:
    return torch.special.erfc(v * -(0.5**0.5)) / 2


def _log_gaussian(v: Tensor) -> Tensor:
    # Autograd through torch's own log_ndtr is far off in the tail.
    below = v.clamp(-1e12, 0) * -(0.5**0.5)
    tail = torch.log(torch.special.erfcx(below) / 2) - below * below
    return torch.where(v < 0, tail, torch.log1p(-_gaussian(-v.clamp(min=0))))


def _reciprocal(v: Tensor) -> Tensor:
    above = v.relu()
    return (1 + above) / (2 + torch.add(-v, above, alpha=2))


def _optimal(v: Tensor) -> Tensor:
    middle = v.clamp(-0.25, 0.25)
    tail = 0.0625 / v.abs().clamp(min=0.25)
    return torch.where(v == middle, 0.5 + middle, torch.where(v < 0, tail, 1 - tail))


DISTRIBUTIONS = {
    "cauchy": Distribution(_cauchy),
    "logistic": Distribution(torch.sigmoid, logsigmoid),
    "gaussian": Distribution(_gaussian, _log_gaussian),
    "reciprocal": Distribution(_reciprocal),
    "optimal": Distribution(_optimal),
    "logistic_phi": Distribution(torch.sigmoid, logsigmoid),  # the network rescales its gaps
}

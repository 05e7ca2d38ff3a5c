"""The tail F(−v) = 1 − F(v) of each comparator's distribution, and its log, precise however small it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from newton_losses._core.autograd import Linearised
from newton_losses._core.bounds import clamp_beyond

PHI_OFFSET = 1e-10
LOG_ZERO = -1e30  # −inf would give NaN gradients
# Kernels cap a thin tail's argument here. Beyond, float64 cannot add up the tails' exponents exactly.
GAUSSIAN_LIMIT, LOGISTIC_LIMIT = 1e6, 1e12


def log_sum_exp(x: Tensor, dim: int) -> Tensor:
    """Keeps `dim`. torch differentiates its own as exp(x − result), which rounding ruins when x is huge."""
    if not x.requires_grad:
        return x.logsumexp(dim, True)
    top = x.detach().amax(dim, True).clamp(min=torch.finfo(x.dtype).min)
    return top + (x - top).exp().sum(dim, True).log()


class Distribution(NamedTuple):
    tail: Callable[[Tensor], Tensor]
    inverse_slope: Callable[[Tensor], Tensor]
    log_tail: Callable[[Tensor], Tensor] | None = None  # None: the tail is too heavy to underflow

    def linearised_tail(self, v: Tensor) -> Linearised:
        return self.tail(v), lambda cotangent: cotangent / self.inverse_slope(v)


def _cauchy(v: Tensor) -> Tensor:
    return torch.atan2(v.new_ones(()), v) / math.pi


def _gaussian(v: Tensor) -> Tensor:
    return torch.special.erfc(v * 0.5**0.5) / 2


def _log_gaussian(v: Tensor) -> Tensor:
    # Autograd through torch's own log_ndtr is far off in the tail.
    far = v.clamp(0, 1e12) * 0.5**0.5
    log_tail = torch.log(torch.special.erfcx(far) / 2) - far * far
    return torch.where(v > 0, log_tail, torch.log1p(-_gaussian(-clamp_beyond(v, high=0))))


def _reciprocal(v: Tensor) -> Tensor:
    tail = 1 / (2 + torch.where(v < 0, -v, v))  # abs would have no slope at a tie
    return torch.where(v < 0, 1 - tail, tail)


def _optimal(v: Tensor) -> Tensor:
    middle = clamp_beyond(v, -0.25, 0.25)
    tail = 0.0625 / v.abs().clamp(min=0.25)
    return torch.where(v == middle, 0.5 - middle, torch.where(v < 0, 1 - tail, tail))


_LOGISTIC = Distribution(lambda v: torch.sigmoid(-v), lambda v: -2 - 2 * v.cosh(), lambda v: logsigmoid(-v))

DISTRIBUTIONS = {
    "cauchy": Distribution(_cauchy, lambda v: v.new_full((), -math.pi).addcmul(v, v, value=-math.pi)),
    "logistic": _LOGISTIC,
    "gaussian": Distribution(_gaussian, lambda v: (v * v / 2).exp() * -(math.tau**0.5), _log_gaussian),
    "reciprocal": Distribution(_reciprocal, lambda v: -(2 + v.abs()).square()),
    "optimal": Distribution(_optimal, lambda v: -(4 * v).square().clamp(min=1)),
    "logistic_phi": _LOGISTIC,  # the network rescales its gaps
}

"""Offers a call to its kernel, or declines it with None. Triton is imported by a kernel's first check."""

import functools

import torch
from torch import Tensor
from torch.autograd.functional import hessian

from newton_losses._core.autograd import Linearised
from newton_losses._core.verdicts import verdicts

from .._losses._ranking import cross_entropy_definition
from .._methods import Laplace, Network
from .._padding import Lists
from .._rank_weights import RankWeights
from .blocks import LONGEST_LIST, LONGEST_WALK, choose_tile, width
from .laplace_trial import OPERATIONS, laplace_trial
from .network_trial import network_trial


def _serves(name: str, method: Network, x: Tensor) -> bool:
    n = x.shape[1]
    return n <= LONGEST_LIST and verdicts.trusts(network_trial, x, name, method.distribution, width(n))


def _walks(name: str, x: Tensor, mask: Tensor | None) -> bool:
    fits = x.shape[1] <= LONGEST_WALK and (mask is None or mask.device == x.device)
    return fits and verdicts.trusts(laplace_trial, x, name, choose_tile(x.shape[1]))


def operate(method: Network, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised | None:
    if not _serves(operation, method, x):
        return None
    from . import network_operators

    return network_operators.operate(method, operation, x, count, *weights)


def operate_laplace(
    method: Laplace, operation: str, x: Tensor, mask: Tensor | None, weigh: RankWeights | None
) -> Linearised | None:
    if operation not in OPERATIONS or not _walks(operation, x, mask):
        return None
    from . import laplace_lists

    return laplace_lists.operate(method, operation, x, mask, weigh, choose_tile(x.shape[1]))


def standardising_factor(x: Tensor, mask: Tensor | None) -> Tensor | None:
    if not _walks("spread", x, mask):
        return None
    from . import spread

    return spread.standardising_factor(x, mask, choose_tile(x.shape[1]))


@functools.cache  # a number would take a launch of its own
def _infinity(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(torch.inf, dtype=dtype, device=device)


def ranking_loss(
    method: Network, lists: Lists, gradient: bool, scale: float, *weights: Tensor
) -> tuple | None:
    scores, labels, mask = lists
    if not _serves("loss", method, scores):
        return None
    from . import network_loss

    if labels.device != scores.device:
        raise ValueError(f"labels must be on the scores' device, {scores.device}; got {labels.device}")
    # Copies, so that a later Hessian sees the same numbers.
    x = scores.detach()
    x = (x.clone() if mask is None else x.where(mask, _infinity(x.dtype, x.device))).contiguous()
    labels = labels.to(torch.float64, copy=True, memory_format=torch.contiguous_format)

    def hessian_sum(weights: Tensor) -> Tensor:
        if _serves("hessian", method, x):
            return network_loss.hessian_sum(method, x, labels, weights)
        absent = x.isinf()
        real = ~absent & ((x + labels).isnan() <= absent).all(1, keepdim=True)

        def weighted(shift: Tensor) -> Tensor:
            return (cross_entropy_definition(method, (x + shift, labels, real)) * weights).sum()

        return hessian(weighted, x.new_zeros(x.shape[1]))

    values, gradients, counts = network_loss.losses(method, x, labels, gradient, scale, *weights)
    return values, gradients, None if weights else hessian_sum, counts

"""Offers a call to its kernel, or declines it with None. Triton is imported by a kernel's first check."""

import torch
from torch import Tensor
from torch.autograd.functional import hessian

from newton_losses._core.autograd import Linearised

from .._losses._ranking import cross_entropy_definition
from .._methods import Network
from .._padding import Lists, arrange, left_out
from .blocks import LONGEST_LIST
from .check import Verdicts

verdicts = Verdicts()


def _serves(name: str, method: Network, x: Tensor) -> bool:
    return x.shape[1] <= LONGEST_LIST and verdicts.trusts(name, method, x)


def operate(method: Network, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised | None:
    if not _serves(operation, method, x):
        return None
    from . import network_operators

    return network_operators.operate(method, operation, x, count, *weights)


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
    x = scores.detach().clone(memory_format=torch.contiguous_format)
    labels = labels.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    absent = left_out(x, mask)
    count, items, _ = arrange(absent)
    arguments = method, x, labels, count, items.contiguous()

    def hessian_sum(weights: Tensor) -> Tensor:
        if verdicts.trusts("hessian", method, x):
            return network_loss.hessian_sum(*arguments, weights)
        real = ~absent & ((x + labels).isnan() <= absent).all(1, keepdim=True)

        def weighted(shift: Tensor) -> Tensor:
            return (cross_entropy_definition(method, (x + shift, labels, real)) * weights).sum()

        return hessian(weighted, x.new_zeros(x.shape[1]))

    return (
        *network_loss.losses(*arguments, gradient, scale, *weights),
        None if weights else hessian_sum,
        count.squeeze(1),
    )

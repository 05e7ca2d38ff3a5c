"""The fused route for a loss linear in the items' expectations: a method's kernel, then the formula's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends import kernels
from .._operation import Operation, pack_finite
from .._padding import Lists, Packed
from .._rank_weights import RankWeights, tabulate_full
from ._list_loss import Derivatives
from ._misplacement import misplacement

_ENTRIES_AT_ONCE = 2**16  # of the lists' Hessians, so that the work stays in the cache


def linear_kernel(describe: Callable[[Any], tuple[str | None, RankWeights]]) -> Callable[..., Any]:
    """What `fused_by` takes. `describe` gives a loss's kernel by name, or None, and its rank weights."""

    def evaluate(loss: Any, arguments: Lists, order: int, scale: float) -> Derivatives | None:
        (x, labels, mask), (formula, weigh) = arguments, describe(loss)
        kernel, operation = (
            kernels("sorting", x.device.type).get(formula),
            loss._operation("expectation", weigh),
        )
        if kernel is None or isinstance(operation.temperature, Tensor) or labels.requires_grad:
            return None
        if order == 2 and operation.method.expectation_hessian is None:
            return None
        lists = pack_finite(x.clone() if order == 2 else x, mask)  # the Hessian is asked for later
        if lists is None or (linearised := operation.linearise(lists, *operation.weights(lists))) is None:
            return None
        (values, pull_back), weights = linearised, tabulate_full(weigh, x.shape[1], x.dtype)
        if (found := kernel(values, labels, mask, weights, scale)) is None:
            return None
        losses, slopes = found
        gradients = pull_back(slopes) if order else slopes
        if loss._standardises:  # the slopes are in proportion to the gains
            distances, pushes = misplacement(x.detach(), -slopes, mask)
            losses, gradients = losses.add_(distances, alpha=scale), gradients.add_(pushes, alpha=scale)

        def hessian_sum(by: Tensor) -> Tensor:
            weighted = lists.to_slots(slopes).double() * by.unsqueeze(1)
            return _sum_hessians(operation, lists, by.nonzero().squeeze(1), weighted).to(by.dtype)

        return losses, gradients, hessian_sum

    return evaluate


def _sum_hessians(operation: Operation, lists: Packed, chosen: Tensor, slopes: Tensor) -> Tensor:
    """A few of the `chosen` lists at a time, so that it needs only a few n×n matrices in all."""
    x, n = lists.x.detach().double(), lists.x.shape[1]
    items = lists.to_slots(torch.arange(n, device=x.device).expand_as(x))
    arguments = x, lists.count, operation.weights(lists)[0].double().expand_as(x), slopes
    total = x.new_zeros(n * n)
    for rows in chosen.split(max(1, _ENTRIES_AT_ONCE // n**2)):
        hessians, order = operation.method.expectation_hessian(*(a.index_select(0, rows) for a in arguments))
        places = items.index_select(0, rows).gather(1, order)
        total.index_add_(0, (places.unsqueeze(2) * n + places.unsqueeze(1)).flatten(), hessians.flatten())
    return total.view(n, n)

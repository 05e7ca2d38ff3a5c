"""The fused route for a loss of each item's expected weight: a method's kernel, then the formula's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._backends import kernels
from .._operation import Operation, pack_finite
from .._padding import Packed
from .._rank_weights import RankWeights, tabulate_full
from ._list_loss import Derivatives

_ENTRIES_AT_ONCE = 2**16  # of the lists' Hessians, so that the work stays in the cache


def expectation_kernel(formula: str, weights_of: Callable[[Any], RankWeights]) -> Callable[..., Any]:
    """What `fused_by` takes, given the name of the formula's kernel and the loss's weights on the ranks."""

    def evaluate(
        loss: Any, x: Tensor, labels: Tensor, mask: Tensor | None, order: int, scale: float
    ) -> Derivatives | None:
        kernel = kernels("sorting", x.device.type).get(formula)
        operation = loss._operation("expectation", weights_of(loss))
        if kernel is None or isinstance(loss.temperature, Tensor) or labels.requires_grad:
            return None
        if order == 2 and operation.method.expectation_hessian is None:
            return None
        lists = pack_finite(x.clone() if order == 2 else x, mask)  # the Hessian is asked for later
        if lists is None or (linearised := operation.linearise(lists, *operation.weights(lists))) is None:
            return None
        (values, pull_back), weights = linearised, tabulate_full(operation.weigh, x.shape[1], x.dtype)
        if (found := kernel(values, labels, mask, weights, scale)) is None:
            return None
        losses, slopes, curvatures = found
        hessian_sum = partial(_hessian_sum, operation, lists, slopes, curvatures)
        return losses, pull_back(slopes) if order else slopes, hessian_sum

    return evaluate


def _hessian_sum(
    operation: Operation, lists: Packed, slopes: Tensor, curvatures: Tensor, by: Tensor
) -> Tensor:
    """Σ wᵢHᵢ for the weights `by`, a few lists at a time, so that it needs a few n×n matrices in all."""
    x, n = lists.x.detach().double(), lists.x.shape[1]
    rank_weights = operation.weights(lists)[0].double().expand_as(x)
    slopes, curvatures = lists.to_slots(slopes).double() * by.unsqueeze(1), curvatures.double() * by
    items = lists.to_slots(torch.arange(n, device=x.device).expand_as(x))
    total, chosen, step = x.new_zeros(n * n), by.nonzero().squeeze(1), max(1, _ENTRIES_AT_ONCE // n**2)
    for start in range(0, len(chosen), step):
        rows = chosen[start : start + step]
        arguments = (
            each.index_select(0, rows) for each in (x, lists.count, rank_weights, slopes, curvatures)
        )
        hessians, order = operation.method.expectation_hessian(*arguments)
        places = items.index_select(0, rows).gather(1, order)
        total.index_add_(0, (places.unsqueeze(2) * n + places.unsqueeze(1)).flatten(), hessians.flatten())
    return total.view(n, n).to(by.dtype)

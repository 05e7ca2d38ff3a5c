"""The fused routes of the metric losses.

A method may have one kernel for the whole loss. Otherwise a loss that is linear in the items' expectations
runs the method's kernel for those, and then the formula's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends import kernels
from .._methods import Laplace
from .._operation import Operation, pack_finite
from .._padding import Lists
from .._rank_weights import RankWeights, tabulate_full
from .._request import Request
from .._spread import standardising_factor
from ._list_loss import Derivatives

_NONLINEAR = ("reciprocal_rank", "average_precision")
_WITH_HESSIANS = ("ndcg", "spearman")
_ENTRIES_AT_ONCE = 2**16  # of the lists' Hessians, so that the work stays in the cache
# Autograd multiplies a vector by Laplace's Hessians with no n×n matrix, so only small input gains by one.
_SHORT_LIST, _FEW_ENTRIES = 64, 2**19


def _has_hessian(operation: Operation, x: Tensor) -> bool:
    if isinstance(operation.method, Laplace):
        return x.shape[1] <= _SHORT_LIST and x.numel() * x.shape[1] <= _FEW_ENTRIES
    return operation.method.expectation_hessian is not None


def evaluate_metric(
    formula: str, weigh: RankWeights, loss: Any, lists: Lists, request: Request
) -> Derivatives | None:
    """For `fused_by`, given the name that back ends know the `formula` by, and its rank weights."""
    (x, labels, mask), operation = lists, loss._operation("expectation", weigh)
    if isinstance(operation.temperature, Tensor) or labels.requires_grad:
        return None
    if request.order == 2 and not (formula in _WITH_HESSIANS and _has_hessian(operation, x)):
        return None
    table, method, misplaces = kernels("sorting", x.device.type), operation.method, loss._standardises
    if kernel := table.get((type(method), "metric_loss")):
        found = kernel(method, formula, lists, tabulate_full(weigh, x.shape[1], x.dtype), misplaces, request)
    elif (kernel := table.get("linear_metric")) and formula not in _NONLINEAR:
        found = _in_two_steps(kernel, operation, formula, lists, misplaces, request)
    else:
        return None
    if found is None:
        return None
    if request.order == 2:  # the Hessian is asked for later
        x, mask = x.clone(), None if mask is None else mask.clone()
    return found[0], found[1], lambda by: _sum_hessians(operation, x, mask, request.standardise, found[2], by)


def _in_two_steps(
    kernel: Callable[..., Any],
    operation: Operation,
    formula: str,
    lists: Lists,
    misplaces: bool,
    request: Request,
) -> tuple[Tensor, ...] | None:
    """The losses, their gradients, and their slopes by the expectations."""
    x, _, mask = lists
    factor = standardising_factor(x, mask) if request.standardise else None
    packed = pack_finite(x if factor is None else x.detach() * factor, mask)
    if packed is None or (linearised := operation.linearise(packed, *operation.weights(packed))) is None:
        return None
    (values, pull_back), table = linearised, tabulate_full(operation.weigh, x.shape[1], x.dtype)
    if (found := kernel(values, formula, lists, table, misplaces, request)) is None:
        return None
    losses, gradients, slopes = found
    if request.order:
        gradients = gradients.add_(pull_back(slopes))
    return losses, gradients if factor is None else gradients.mul_(factor), slopes


def _sum_hessians(
    operation: Operation, x: Tensor, mask: Tensor | None, standardise: bool, slopes: Tensor, by: Tensor
) -> Tensor:
    """A few lists at a time, of those with a weight, so that it needs only a few n×n matrices in all."""
    n, factor = x.shape[1], standardising_factor(x, mask) if standardise else 1
    lists = pack_finite(x.detach() * factor, mask)
    assert lists is not None  # or the kernel would have declined
    x, slopes = lists.x.double(), lists.to_slots(slopes).double() * (by.unsqueeze(1) * factor**2)
    items = lists.to_slots(torch.arange(n, device=x.device).expand_as(x))
    arguments = x, lists.count, operation.weights(lists)[0].double().expand_as(x), slopes
    total, hessians_of = x.new_zeros(n * n), getattr(operation.method, f"{operation.name}_hessian")
    for rows in by.nonzero().squeeze(1).split(max(1, _ENTRIES_AT_ONCE // n**2)):
        hessians, order = hessians_of(*(a.index_select(0, rows) for a in arguments))
        places = items.index_select(0, rows).gather(1, order)
        total.index_add_(0, (places.unsqueeze(2) * n + places.unsqueeze(1)).flatten(), hessians.flatten())
    return total.view(n, n).to(by.dtype)

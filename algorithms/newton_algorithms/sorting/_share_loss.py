"""Losses of each item's share of some weights on the ranks, and their derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._dispatch import is_fusable
from ._launch import read_labels
from ._launch_operators import Packed, operate, pack
from ._list_loss import Derivatives, Found, ListLoss
from ._lists import Operation
from ._memory import check_memory
from ._networks import Network
from ._weights import Weigh, tabulate_full

_ENTRIES_AT_ONCE = 2**16  # of the lists' Hessians, so that the work stays in the cache


class _Evaluation(NamedTuple):
    """`slopes` (B, n) and `bends` (B,) are the losses' first and second derivatives by the shares."""

    operation: Operation
    lists: Packed
    pull_back: Callable[[np.ndarray], np.ndarray]
    losses: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray

    def hessian_sum(self, list_weights: Tensor) -> Tensor:
        (batch, n), lists = self.slopes.shape, self.lists
        x, weights, slopes, bends = (
            torch.from_numpy(array).double()
            for array in (lists.x, self.operation.weights(lists), lists.moved(self.slopes, True), self.bends)
        )
        items = torch.from_numpy(lists.moved(np.tile(np.arange(n), (batch, 1)), True))
        count = torch.from_numpy(lists.counts).unsqueeze(1)
        slopes, bends = slopes * list_weights.unsqueeze(1), bends * list_weights
        inputs = items, x, count, weights.expand_as(x), slopes, bends
        total = x.new_zeros(n * n)
        for items, *part in zip(*(t.split(max(1, _ENTRIES_AT_ONCE // n**2)) for t in inputs), strict=True):
            hessians, order = self.operation.method.spread_hessian(*part)  # type: ignore[union-attr]
            items = items.gather(1, order)
            total.index_add_(0, (items.unsqueeze(2) * n + items.unsqueeze(1)).flatten(), hessians.flatten())
        return total.view(n, n).to(list_weights.dtype)


class ShareLoss(ListLoss):
    """A subclass gives the weights, a kernel of `_kernels.metrics`, and the definition."""

    _kernel: Callable[..., bool]

    def _weigh(self) -> Weigh:
        raise NotImplementedError

    def _operation(self) -> Operation:
        return Operation("spread", self._method(), self._weigh())

    def _shares(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return self._operation().apply(scores, mask, self.temperature)

    def _evaluate(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> _Evaluation | None:
        if isinstance(self.temperature, Tensor) or labels.requires_grad:
            return None
        operation = self._operation().with_default(self.temperature)
        check_memory(operation.method, "spread", scores, fused=True)
        if (lists := pack(operation.method, scores, mask)) is None:
            return None
        shares, pull_back = operate(operation.method, "spread", lists, operation.weights(lists))
        (batch, n), dtype, (grades, real) = shares.shape, shares.dtype, read_labels(labels, mask)
        results = np.zeros(batch, dtype), np.zeros((batch, n), dtype), np.zeros(batch, dtype)
        weights = tabulate_full(operation.weigh, n, dtype)[0]
        if not self._kernel(shares, grades, real, grades.argsort(1), weights, results):
            return None
        return _Evaluation(operation, lists, pull_back, *results)

    def _on_host(self, scores: Tensor, labels: Tensor, mask: Tensor | None, gradient: bool) -> Found:
        if (found := self._evaluate(scores, labels, mask)) is None:
            return None
        return found.losses, found.pull_back(found.slopes) if gradient else found.slopes[:0]

    def derivatives(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Derivatives:
        """As `RankingLoss.derivatives`. The networks are left to autograd."""
        scores, labels, mask, _ = self._arguments(scores, labels, mask)
        if not is_fusable(scores) or scores.numel() == 0 or isinstance(self._method(), Network):
            return None
        if (found := self._evaluate(scores, labels, mask)) is None:
            return None
        losses, gradients = map(torch.from_numpy, (found.losses, found.pull_back(found.slopes)))
        return losses.view(scores.shape[:-1]), gradients.view(scores.shape), found.hessian_sum

"""Relaxations of the metrics for which an item is relevant, by a positive label, or not."""

from functools import partial

import torch
from torch import Tensor

from newton_losses._core.arguments import check_count

from .._methods import Temperature
from .._padding import masked
from .._rank_weights import AmongTop, Reciprocal, own_rank
from ._fused_metric import evaluate_metric
from ._list_loss import IGNORE_INDEX, fused_by
from ._metric import MetricLoss, mean_over, relevance


class RecallLoss(MetricLoss):
    """1 − recall@k: the mean, over the items with a positive label, of 1 less their `soft_topk` membership.

    A list with no such item has loss 0. A weight multiplies its item's term. The other arguments are
    `NDCGLoss`'s.

    Examples:
        >>> RecallLoss(2, temperature=0.01)(torch.tensor([3.0, 2.0, 1.0]), torch.tensor([1, 0, 1]))
        tensor(0.5000)
    """

    def __init__(
        self,
        k: int,
        method: str | None = None,
        *,
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        check_count("k", k)
        super().__init__(
            method,
            temperature=temperature,
            distribution=distribution,
            reduction=reduction,
            ignore_index=ignore_index,
        )
        self.k = k

    @fused_by(lambda loss, *call: evaluate_metric("recall", AmongTop(loss.k), loss, *call))
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        relevant = relevance(labels, mask, scores.dtype)
        missed = 1 - self._operation("expectation", AmongTop(self.k)).apply(scores, mask)
        return mean_over(relevant, missed, weights) + self._misplacement(scores, relevant, mask, weights)


class ReciprocalRankLoss(MetricLoss):
    """1 − 1/place of the best item with a positive label, where 1/place is averaged over its soft places.

    Places after `k` count as 0. A list with no such item has loss 0. The loss is multiplied by the
    mean weight of those items. The other arguments are `NDCGLoss`'s.

    Examples:
        >>> ReciprocalRankLoss(temperature=0.01)(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor(3))
        tensor(0.7500)
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        k: int | None = None,
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        if k is not None:
            check_count("k", k)
        super().__init__(
            method,
            temperature=temperature,
            distribution=distribution,
            reduction=reduction,
            ignore_index=ignore_index,
        )
        self.k = k

    @fused_by(lambda loss, *call: evaluate_metric("reciprocal_rank", Reciprocal(loss.k), loss, *call))
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        relevant = relevance(labels, mask, scores.dtype)
        is_relevant, lowest = relevant > 0, torch.finfo(scores.dtype).min
        keys = torch.where(is_relevant, scores.clamp(min=lowest), -torch.inf)
        # The other relevant items are left out, or the best one would push them down to keep its place.
        is_best = is_relevant & (keys.argmax(1, True) == torch.arange(scores.shape[1], device=scores.device))
        rivals = torch.where(is_best, keys.amax(1, True), scores), masked(is_best | ~is_relevant, mask, False)
        reciprocals = self._operation("expectation", Reciprocal(self.k)).apply(*rivals)
        missed = 1 - (reciprocals * is_best).sum(1, keepdim=True)
        return mean_over(relevant, missed, weights) + self._misplacement(scores, relevant, mask, weights)


class AveragePrecisionLoss(MetricLoss):
    """1 − average precision, as in Smooth-AP (Brown et al., 2020).

    The precision at an item with a positive label is its soft place among such items, over its soft place
    among all. A list with no such item has loss 0. A weight multiplies its item's term. The arguments are
    `NDCGLoss`'s, without `k` and `gain`.

    Examples:
        The precisions are 1 and ½:

        >>> scores = torch.tensor([4.0, 3.0, 2.0, 1.0])
        >>> AveragePrecisionLoss(temperature=0.01)(scores, torch.tensor([1, 0, 0, 1]))
        tensor(0.2500)
    """

    @fused_by(partial(evaluate_metric, "average_precision", own_rank))
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        relevant, ranks = relevance(labels, mask, scores.dtype), self._operation("expectation", own_rank)
        is_relevant = relevant > 0
        places = torch.where(is_relevant, ranks.apply(-scores, mask), 1)
        missed = 1 - ranks.apply(-scores, is_relevant) / places
        return mean_over(relevant, missed, weights) + self._misplacement(scores, relevant, mask, weights)

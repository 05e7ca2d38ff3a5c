"""A relaxation of NDCG, as a loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, check_shape

from .._methods import Temperature
from .._padding import Lists, masked
from .._rank_weights import Discount
from .._request import Request
from ._arguments import require_nonnegative
from ._fused_metric import evaluate_metric
from ._list_loss import IGNORE_INDEX, Derivatives, fused_by
from ._metric import MetricLoss, weighted


def _exponential(grades: Tensor) -> Tensor:
    """2^label − 1, over 2 to the list's best label, so that it cannot overflow."""
    return torch.exp2(grades - grades.amax(1, keepdim=True)) * -torch.expm1(-math.log(2) * grades)


_GAINS = {"exponential": _exponential, "linear": torch.positive}


def _evaluate(loss: "NDCGLoss", lists: Lists, request: Request) -> Derivatives | None:
    x, labels, mask = lists
    if callable(loss.gain):
        if request.order == 2 or not x.is_cpu:  # no kernel would take the gains
            return None
        lists = x, loss._gains(masked(labels.to(x.dtype), mask), mask), mask
    formula = "ndcg" if loss.gain == "exponential" else "ndcg_of_gains"
    return evaluate_metric(formula, Discount(loss.k), loss, lists, request)


class NDCGLoss(MetricLoss):
    """1 − NDCG@k, with each item's discount 1/log₂(1 + place) averaged over its soft places.

    A list whose gains are all equal has loss 0 and no gradient. Weights multiply the gains, but not those
    of the ideal DCG that the loss is divided by, so doubling all weights doubles the loss.

    Args:
        method: Any method of `soft_rank`; `"laplace"` by default.
        k: How many of the best places count; all of them by default.
        gain: `"exponential"` for 2^label − 1, `"linear"` for the label, or a function from the labels, as
            floats, to their gains. No gain may be negative.
        temperature: In the units of the scores. A `Parameter` is learned. By default it follows each list's
            deviation, and the loss gains a small term for how far items are out of place.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.
        ignore_index: The class index of a list to skip.

    Examples:
        The one relevant item is in third place, where the discount is ½:

        >>> NDCGLoss(temperature=0.01)(torch.tensor([3.0, 2.0, 1.0]), torch.tensor([0, 0, 1]))
        tensor(0.5000)
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        k: int | None = None,
        gain: str | Callable[[Tensor], Tensor] = "exponential",
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        if k is not None:
            check_count("k", k)
        if not callable(gain):
            check_choice("gain, unless a function,", gain, _GAINS)
        super().__init__(
            method,
            temperature=temperature,
            distribution=distribution,
            reduction=reduction,
            ignore_index=ignore_index,
        )
        self.k, self.gain = k, gain

    def _gains(self, grades: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(self.gain, str):
            message = "NDCG needs labels of at least 0; mark padding with `mask`, not with a label"
            return _GAINS[self.gain](require_nonnegative(grades, message))
        gains = self.gain(grades)
        check_shape("the result of gain", gains, grades.shape)
        return require_nonnegative(masked(gains.to(grades.dtype), mask), "NDCG needs gains of at least 0")

    @fused_by(_evaluate)
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        gains, n = self._gains(masked(labels.to(scores.dtype), mask), mask), scores.shape[1]
        discounts = Discount(self.k)(torch.arange(1, n + 1, dtype=scores.dtype, device=scores.device), n)
        ideal = (gains.sort(1)[0] * discounts).sum(1)
        best = ideal if weights is None else ((gains * weights).sort(1)[0] * discounts).sum(1)
        graded = masked(gains != gains.amax(1, keepdim=True), mask, False).any(1)
        reached = weighted(gains, weights) * self._operation("expectation", Discount(self.k)).apply(
            scores, mask
        )
        missed = (best - reached.sum(1)) / torch.where(graded, ideal, 1)
        return graded * (missed + self._misplacement(scores, gains, mask, weights))

"""Relaxations of NDCG and Spearman's correlation, as losses."""

import math

import torch
from torch import Tensor

from newton_losses._core.arguments import check_count
from newton_losses._core.torch_private import is_concrete

from .._methods import Temperature
from .._padding import masked
from .._rank_weights import Discount, own_rank
from ._expectation import expectation_kernel
from ._list_loss import ListLoss, fused_by


def _average_ranks(labels: Tensor, mask: Tensor | None) -> Tensor:
    """Ranks from 1 among the real items of each list (B, n). Ties get their mean, and a NaN stays NaN."""
    keys = labels.detach() if labels.is_floating_point() else labels.double()
    keys = keys.float() if keys.element_size() < 4 else keys
    keys = masked(keys.clamp(max=torch.finfo(keys.dtype).max), mask, math.inf).contiguous()
    ordered = keys.sort(1)[0]
    lower, not_higher = (torch.searchsorted(ordered, keys, side=side) for side in ("left", "right"))
    return torch.where(keys.isnan(), keys, (lower + 1 + not_higher).to(keys.dtype) / 2)


class NDCGLoss(ListLoss):
    """1 − NDCG@k, with each item's discount 1/log₂(1 + place) averaged over its soft places.

    The gain of a label is 2^label − 1, and labels must not be negative. A list whose labels are all equal has
    loss 0 and no gradient.

    Args:
        method: Any method of `soft_rank`.
        k: How many of the best places count; all of them by default.
        temperature: As in `soft_topk`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.

    Examples:
        The one relevant item is in third place, where the discount is ½:

        >>> NDCGLoss(temperature=0.01)(torch.tensor([3.0, 2.0, 1.0]), torch.tensor([0, 0, 1]))
        tensor(0.5000)
    """

    def __init__(
        self,
        method: str = "neural_sort",
        *,
        k: int | None = None,
        temperature: Temperature = None,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        if k is not None:
            check_count("k", k)
        super().__init__(method, temperature, distribution, reduction)
        self.k = k

    @fused_by(expectation_kernel("ndcg", lambda loss: Discount(loss.k)))
    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        grades, n = masked(labels.to(scores.dtype), mask), scores.shape[1]
        if not (grades.is_cpu and is_concrete(grades)):
            grades = grades.masked_fill(grades < 0, math.nan)
        elif (grades < 0).any():
            raise ValueError("NDCG needs labels of at least 0; mark padding with `mask`, not with a label")
        best = grades.amax(1, keepdim=True)
        gains = torch.exp2(grades - best) * -torch.expm1(-math.log(2) * grades)  # (2^label − 1)/2^best
        ranks = torch.arange(1, n + 1, dtype=scores.dtype, device=scores.device)
        ideal = (gains.sort(1)[0] * Discount(self.k)(ranks, n)).sum(1)
        graded = masked(grades != best, mask, False).any(1)
        reached = (gains * self._operation("expectation", Discount(self.k)).apply(scores, mask)).sum(1)
        return graded * (1 - reached / torch.where(graded, ideal, 1))


class SpearmanLoss(ListLoss):
    """1 − ρ, by Spearman's formula on the soft ranks r and the labels' ranks t, with ties averaged.

    The loss is ½‖r − t‖²/‖t − mean t‖², which is 6Σ(r − t)²/(n³ − n) without ties. It does not divide by the
    scores' deviation, so constant scores have an ordinary gradient. A list whose labels are all equal has
    loss 0 and no gradient.

    Args:
        method: Any method of `soft_rank`.
        temperature: As in `soft_rank`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.

    Examples:
        >>> SpearmanLoss()(torch.tensor([3.0, 2.0, 1.0]), torch.tensor([10, 20, 30]))
        tensor(2.)
    """

    def __init__(
        self,
        method: str = "projection",
        *,
        temperature: Temperature = None,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        super().__init__(method, temperature, distribution, reduction)

    @fused_by(expectation_kernel("spearman", lambda loss: own_rank))
    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        truth = _average_ranks(labels, mask).to(scores.dtype)
        length = scores.shape[1] if mask is None else mask.sum(1, keepdim=True)
        variation = masked(truth - (length + 1) / 2, mask).square().sum(1)
        error = (
            masked(self._operation("expectation", own_rank).apply(scores, mask) - truth, mask).square().sum(1)
        )
        return error * ((variation > 0) / (2 * variation.clamp(min=0.25)))

"""Relaxations of NDCG and Spearman's correlation, as losses."""

import math

import torch
from torch import Tensor

from .._arguments import check_count
from .._dispatch import is_fusable
from ._hard_ranks import average_ranks
from ._kernels.metrics import ndcg, spearman
from ._list_loss import masked
from ._methods import Temperature
from ._share_loss import ShareLoss
from ._weights import Discount, Weigh, own_rank


class NDCGLoss(ShareLoss):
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

    _kernel = staticmethod(ndcg)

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

    def _weigh(self) -> Weigh:
        return Discount(self.k)

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        grades, n = masked(labels.to(scores.dtype), mask), scores.shape[1]
        if not is_fusable(grades):
            grades = grades.masked_fill(grades < 0, math.nan)
        elif (grades < 0).any():
            raise ValueError("NDCG needs labels of at least 0; mark padding with `mask`, not with a label")
        best = grades.amax(1, keepdim=True)
        gains = torch.exp2(grades - best) * -torch.expm1(-math.log(2) * grades)  # (2^label − 1)/2^best
        ranks = torch.arange(1, n + 1, dtype=scores.dtype, device=scores.device)
        ideal = (gains.sort(1)[0] * self._weigh()(ranks, n)).sum(1)
        graded = masked(grades != best, mask, False).any(1)
        reached = (gains * self._shares(scores, mask)).sum(1)
        return graded * (1 - reached / torch.where(graded, ideal, 1))


class SpearmanLoss(ShareLoss):
    """1 − ρ, by Spearman's formula on the soft ranks r and the labels' ranks t, with ties averaged.

    The loss is ½‖r − t‖²/‖t − mean t‖², which is 6Σ(r − t)²/(n³ − n) without ties. It does not divide by the
    spread of the scores, so constant scores have an ordinary gradient. A list whose labels are all equal has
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

    _kernel = staticmethod(spearman)

    def __init__(
        self,
        method: str = "projection",
        *,
        temperature: Temperature = None,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        super().__init__(method, temperature, distribution, reduction)

    def _weigh(self) -> Weigh:
        return own_rank

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        truth = average_ranks(labels, mask).to(scores.dtype)
        length = scores.shape[1] if mask is None else mask.sum(1, keepdim=True)
        spread = masked(truth - (length + 1) / 2, mask).square().sum(1)
        error = masked(self._shares(scores, mask) - truth, mask).square().sum(1)
        return error * ((spread > 0) / (2 * spread.clamp(min=0.25)))

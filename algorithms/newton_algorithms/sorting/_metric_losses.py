"""Relaxations of top-k accuracy, NDCG and Spearman's correlation, as losses."""

import math

import torch
from torch import Tensor

from .._arguments import check_count
from .._dispatch import is_fusable
from ._hard_ranks import average_ranks
from ._list_loss import ListLoss
from ._methods import Temperature, require_matrix


def _masked(x: Tensor, mask: Tensor | None, fill: float = 0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


class TopKLoss(ListLoss):
    """Top-k classification: −log of the true class's mass on the top k ranks, averaged over the true classes.

    The mass is from `soft_permutation`, capped at 1, and its logarithm is exact however far down the class
    is. A list without a true class has loss 0.

    Labels are either class indices, shaped like the scores without their last axis, or flags shaped like the
    scores, which are nonzero for each true class.

    Args:
        k: How many guesses are allowed.
        method: `"odd_even"`, `"bitonic"`, `"neural_sort"` or `"soft_sort"`.
        temperature: As in `soft_permutation`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.

    Examples:
        Class 2 ties for second place, so it is half inside the top two:

        >>> TopKLoss(2, "neural_sort")(torch.tensor([9.0, 1.0, 1.0, -5.0]), torch.tensor(2))
        tensor(0.6931)
    """

    def __init__(
        self,
        k: int,
        method: str = "bitonic",
        *,
        temperature: Temperature = 0.1,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        check_count("k", k)
        require_matrix(method, "TopKLoss", "soft_topk with a loss of your own")
        super().__init__(method, temperature, distribution, reduction)
        self.k = k

    def _check(self, scores: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != scores.shape[:-1]:
            return super()._check(scores, labels)
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"class indices must be integers; got {labels.dtype}")
        n = scores.shape[-1]
        flags = labels.unsqueeze(-1) == torch.arange(n, device=labels.device)
        known = flags.any(-1)
        if not is_fusable(labels):
            return flags / known.unsqueeze(-1)  # NaN for an unknown class
        if not known.all():
            raise ValueError(f"class indices must be from 0 to {n - 1}; got {labels[~known][0].item()}")
        return flags

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        true = _masked(labels.to(scores.dtype), mask).clamp(-1, 1).abs().ceil()  # keeps a NaN
        logs = self._lists(scores, mask).log_top(self.k).clamp(max=0)
        return (logs * true).sum(1) / -true.sum(1).clamp(min=1)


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

    def _discounts(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        places = (length + 1 - ranks).clamp(min=1)
        discounts = 1 / torch.log2(1 + places)
        return discounts if self.k is None else discounts * (places <= self.k)

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        grades, n = _masked(labels.to(scores.dtype), mask), scores.shape[1]
        if not is_fusable(grades):
            grades = grades.masked_fill(grades < 0, math.nan)
        elif (grades < 0).any():
            raise ValueError("NDCG needs labels of at least 0; mark padding with `mask`, not with a label")
        best = grades.amax(1, keepdim=True)
        gains = torch.exp2(grades - best) * -torch.expm1(-math.log(2) * grades)  # (2^label − 1)/2^best
        ranks = torch.arange(1, n + 1, dtype=scores.dtype, device=scores.device)
        ideal = (gains.sort(1)[0] * self._discounts(ranks, n)).sum(1)
        graded = _masked(grades != best, mask, False).any(1)
        reached = (gains * self._lists(scores, mask).spread(self._discounts)).sum(1)
        return graded * (1 - reached / torch.where(graded, ideal, 1))


class SpearmanLoss(ListLoss):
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

    def __init__(
        self,
        method: str = "projection",
        *,
        temperature: Temperature = None,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        super().__init__(method, temperature, distribution, reduction)

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        truth = average_ranks(labels, mask).to(scores.dtype)
        length = scores.shape[1] if mask is None else mask.sum(1, keepdim=True)
        spread = _masked(truth - (length + 1) / 2, mask).square().sum(1)
        error = _masked(self._lists(scores, mask).rank() - truth, mask).square().sum(1)
        return error * ((spread > 0) / (2 * spread.clamp(min=0.25)))

"""A relaxation of Spearman's correlation, as a loss."""

import math
from functools import partial

import torch
from torch import Tensor

from .._padding import masked
from .._rank_weights import own_rank
from ._fused_metric import evaluate_metric
from ._list_loss import fused_by
from ._metric import MetricLoss, weighted


def _centred_ranks(labels: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Ranks among each list's real items, less their mean. Ties share theirs, and a NaN stays NaN."""
    is_float = labels.is_floating_point()  # integers stay integers, since floats would merge large ones
    keys = labels.detach().to(torch.promote_types(labels.dtype, torch.float32) if is_float else torch.long)
    last = math.inf if is_float else torch.iinfo(torch.long).max
    keys = masked(keys, mask, last).contiguous()
    ordered, length = keys.sort(1)[0], labels.shape[1] if mask is None else mask.sum(1, keepdim=True)
    lower, not_higher = (torch.searchsorted(ordered, keys, side=side) for side in ("left", "right"))
    centred = (lower + not_higher.clamp(max=length) - length).to(dtype) / 2
    return masked(centred.masked_fill(keys.isnan(), math.nan), mask)


class SpearmanLoss(MetricLoss):
    """1 − ρ, the correlation between the soft ranks and the labels' ranks, with tied labels' ranks averaged.

    The soft ranks' deviation is taken to be that of 1, …, n. So a better order never costs more, and
    constant scores cost 1 and have an ordinary gradient. With tied labels ρ stays below 1, as in SciPy.
    A list whose labels are all equal has loss 0 and no gradient. A weight multiplies its item's term.
    The arguments are `NDCGLoss`'s, without `k` and `gain`.

    Examples:
        >>> SpearmanLoss(temperature=0.01)(torch.tensor([3.0, 2.0, 1.0]), torch.tensor([10, 20, 30]))
        tensor(2.)
    """

    @fused_by(partial(evaluate_metric, "spearman", own_rank))
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        truth = _centred_ranks(labels, mask, scores.dtype)
        length = masked(torch.ones_like(truth), mask).sum(1, keepdim=True).clamp(min=2)
        ranks = self._operation("expectation", own_rank).apply(scores, mask) - (length + 1) / 2
        unit_truth = truth / truth.square().sum(1, keepdim=True).clamp(min=0.25).sqrt()
        terms = unit_truth * (unit_truth - ranks / ((length**3 - length) / 12).sqrt())
        return weighted(terms, weights).sum(1) + self._misplacement(scores, truth, mask, weights)

"""The cross-entropy between a relaxed permutation matrix and the true one."""

import math

import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised, with_own_gradient

from ..._backends import kernels
from .._memory import check_memory
from .._methods import Method, Temperature, require_matrix
from .._methods._distributions import LOG_ZERO, log_sum_exp
from .._padding import Lists, left_out, masked, pack
from .._request import Request
from ._list_loss import IGNORE_INDEX, ListLoss, fused_by


def _log_likelihoods(log_mass: Tensor, right: Tensor) -> Linearised:
    """Q log M + (1 − Q) log(1 − M) as (B, group, rank), where Q is `right`."""
    log_wrong = log_mass.masked_fill(right, LOG_ZERO)
    dominant = log_wrong > math.log(0.75)  # 1 − M would cancel, so add up the row's other entries
    log_others = log_mass.masked_fill(dominant, LOG_ZERO)
    wrong = log_wrong.masked_fill(dominant, LOG_ZERO).exp()
    log_complement = torch.where(dominant, log_sum_exp(log_others, 1), torch.log1p(-wrong))

    def pull_back(cotangent: Tensor) -> Tensor:
        rates = right.addcdiv(wrong, wrong - 1).mul_(cotangent)
        return rates.addcmul_(log_others.softmax(1), (cotangent * dominant).sum(1, keepdim=True))

    return torch.where(right, log_mass, log_complement), pull_back


def _group_means(weights: Tensor, groups: Tensor) -> Tensor:
    """As (B, group, 1). Group n, of the padding, is dropped."""
    members = groups.unsqueeze(1) == torch.arange(groups.shape[1], device=groups.device).unsqueeze(1)
    return (members * weights.unsqueeze(1)).sum(2, keepdim=True) / members.sum(2, keepdim=True).clamp(min=1)


def cross_entropy_definition(method: Method, arguments: Lists, weights: Tensor | None = None) -> Tensor:
    """Each list's `RankingLoss`, in torch."""
    (scores, labels, mask), n = arguments, arguments[0].shape[1]
    check_memory(method, "loss", scores, fused=False)
    lists, absent = pack(scores, left_out(scores, mask))
    x, count, labels, real = lists.x, lists.count, lists.to_slots(labels), ~absent
    # A group is named by its first rank, which is the number of lower labels. Padding is in group n.
    lower = (labels.unsqueeze(1) < labels.unsqueeze(2)) & real.unsqueeze(1)
    groups = lower.sum(2).masked_fill(absent, n)
    right = groups.sort(1)[0].unsqueeze(1) == torch.arange(n, device=x.device).unsqueeze(1)
    log_mass = method.log_mass(x, count, groups)
    terms = with_own_gradient(log_mass, lambda log_mass: _log_likelihoods(log_mass, right))
    terms = terms if weights is None else terms * _group_means(lists.to_slots(weights), groups)
    graded, unknown = (groups % n).any(1), (real & (x + labels).isnan()).any(1)
    scale = -graded.to(x.dtype) / count.squeeze(1).clamp(min=1) ** 2
    return terms.sum((1, 2)) * scale.masked_fill(unknown, math.nan)


def cross_entropy(loss: ListLoss, lists: Lists, request: Request) -> tuple | None:
    """A back end's `Derivatives`, and then how many items of each list count."""
    method = loss._operation("log_mass").method
    weights = () if request.weights is None else (request.weights,)
    name = "weighted_ranking_loss" if weights else "ranking_loss"
    kernel = kernels("sorting", lists[0].device.type).get((type(method), name))
    if kernel is None or request.standardise:
        return None
    found = kernel(method, lists, request.order > 0, request.scale, *weights)
    return None if found is None or (request.order == 2 and found[2] is None) else found


class RankingLoss(ListLoss):
    """Binary cross-entropy between `soft_permutation(scores)` and the order of the labels.

    With M[r, g] the mass of rank r on the items that have label g, and Q[r, g] = 1 where rank r belongs to
    that label, a list of n real items has the loss −Σ (Q log M + (1 − Q) log(1 − M)) / n². Without ties
    that is the mean over the entries of P. Nothing is clamped and nothing underflows, so the worst mistakes
    keep their gradient. Infinite scores are left out like padding. With weights, the terms of each label
    are multiplied by the mean weight of its items.

    Args:
        method: Any method of `soft_permutation`, which cites their papers.
        temperature: As in `soft_permutation`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.
        ignore_index: The class index of a list to skip.

    Examples:
        A tie between two items leaves every entry of P at ½, and the loss at log 2:

        >>> RankingLoss()(torch.zeros(2), torch.tensor([0, 1]))
        tensor(0.6931)
    """

    def __init__(
        self,
        method: str = "odd_even",
        *,
        temperature: Temperature = 0.1,
        distribution: str = "cauchy",
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        require_matrix(method, "RankingLoss", "SpearmanLoss or NDCGLoss")
        super().__init__(method, temperature, distribution, reduction, ignore_index)

    @fused_by(cross_entropy)
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        return cross_entropy_definition(self._operation("log_mass").method, (scores, labels, mask), weights)

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None, *weights: Tensor) -> Tensor:
        if isinstance(self.temperature, Tensor):
            mask = ~left_out(scores, mask)
            scores = masked(scores, mask) * self._operation("log_mass").factor(self.temperature, scores)
        return super()._reduced(scores, labels, mask, *weights)

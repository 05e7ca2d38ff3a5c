"""The cross-entropy between a relaxed permutation matrix and the true one."""

import math

import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised, with_own_gradient

from ..._backends import kernels
from .._memory import check_memory
from .._methods import Temperature, require_matrix
from .._methods._distributions import LOG_ZERO, log_sum_exp
from .._padding import Lists, masked, pack
from ._list_loss import ListLoss, fused_by


def _log_likelihood(log_mass: Tensor, right: Tensor) -> Linearised:
    """Σ Q log M + (1 − Q) log(1 − M) over (B, group, rank), where Q is `right`."""
    log_wrong = log_mass.masked_fill(right, LOG_ZERO)
    dominant = log_wrong > math.log(0.75)  # 1 − M would cancel, so add up the row's other entries
    log_others = log_mass.masked_fill(dominant, LOG_ZERO)
    wrong = log_wrong.masked_fill(dominant, LOG_ZERO).exp()
    log_complement = torch.where(dominant, log_sum_exp(log_others, 1), torch.log1p(-wrong))

    def pull_back(cotangent: Tensor) -> Tensor:
        rates = right.addcdiv(wrong, wrong - 1).addcmul_(log_others.softmax(1), dominant.any(1, keepdim=True))
        return rates.mul_(cotangent.reshape(-1, 1, 1))

    return torch.where(right, log_mass, log_complement).sum((1, 2)), pull_back


def cross_entropy(loss: ListLoss, lists: Lists, order: int, scale: float) -> tuple | None:
    """A back end's `Derivatives`, and then how many items of each list count."""
    method = loss._operation("log_mass").method
    kernel = kernels("sorting", lists[0].device.type).get((type(method), "ranking_loss"))
    return None if kernel is None else kernel(method, lists, order > 0, scale)


class RankingLoss(ListLoss):
    """Binary cross-entropy between `soft_permutation(scores)` and the order of the labels.

    With M[r, g] the mass of rank r on the items that have label g, and Q[r, g] = 1 where rank r belongs to
    that label, a list of n real items has the loss −Σ (Q log M + (1 − Q) log(1 − M)) / n². Without ties
    that is the mean over the entries of P. Nothing is clamped and nothing underflows, so the worst mistakes
    keep their gradient. Infinite scores are left out like padding.

    Args:
        method: Any method of `soft_permutation`, which cites their papers.
        temperature: As in `soft_permutation`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.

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
    ) -> None:
        require_matrix(method, "RankingLoss", "SpearmanLoss or NDCGLoss")
        super().__init__(method, temperature, distribution, reduction)

    @fused_by(cross_entropy)
    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        method, n = self._operation("log_mass").method, scores.shape[1]
        check_memory(method, "loss", scores, fused=False)
        lists, absent = pack(scores, masked(scores.isinf(), mask, True))
        x, count, labels, real = lists.x, lists.count, lists.to_slots(labels), ~absent
        # A group is named by its first rank, which is the number of lower labels. Padding is in group n.
        lower = (labels.unsqueeze(1) < labels.unsqueeze(2)) & real.unsqueeze(1)
        groups = lower.sum(2).masked_fill(absent, n)
        right = groups.sort(1)[0].unsqueeze(1) == torch.arange(n, device=x.device).unsqueeze(1)
        log_mass = method.log_mass(x, count, groups)
        total = with_own_gradient(log_mass, lambda log_mass: _log_likelihood(log_mass, right))
        graded, unknown = (groups % n).any(1), (real & (x + labels).isnan()).any(1)
        scale = -graded.to(x.dtype) / count.squeeze(1).clamp(min=1) ** 2
        return total * scale.masked_fill(unknown, math.nan)

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(self.temperature, Tensor):
            mask = masked(~scores.isinf(), mask, False)
            scores = masked(scores, mask) * self._operation("log_mass").factor(self.temperature, scores)
        return super()._reduced(scores, labels, mask)

"""The cross-entropy between a relaxed permutation matrix and the true one."""

import math

import numpy as np
import torch
from torch import Tensor

from .._dispatch import Linearised, is_fusable, with_own_gradient
from ._distributions import LOG_ZERO, log_sum_exp
from ._launch import LabelledLists, ranking_loss
from ._list_loss import Derivatives, Found, ListLoss
from ._memory import check_memory
from ._methods import Temperature, require_matrix, stretch


def _log_likelihood(log_mass: Tensor, right: Tensor) -> Linearised:
    """Σ Q log M + (1 − Q) log(1 − M) over (B, group, rank), where Q is `right`."""
    log_wrong = log_mass.masked_fill(right, LOG_ZERO)
    dominant = log_wrong > math.log(0.75)  # 1 − M would cancel, so add up the row's other entries
    log_others = log_mass.masked_fill(dominant, LOG_ZERO)
    wrong = log_wrong.masked_fill(dominant, LOG_ZERO).exp()
    log_spared = torch.where(dominant, log_sum_exp(log_others, 1), torch.log1p(-wrong))

    def pull_back(cotangent: Tensor) -> Tensor:
        rates = right.addcdiv(wrong, wrong - 1).addcmul_(log_others.softmax(1), dominant.any(1, keepdim=True))
        return rates.mul_(cotangent.reshape(-1, 1, 1))

    return torch.where(right, log_mass, log_spared).sum((1, 2)), pull_back


class RankingLoss(ListLoss):
    """Binary cross-entropy between `soft_permutation(scores)` and the order of the labels.

    With M[r, g] the mass of rank r on the items that share label g, and Q[r, g] = 1 where rank r belongs to
    that label, a list of n real items has the loss −Σ (Q log M + (1 − Q) log(1 − M)) / n². Without ties
    that is the mean over the entries of P. Nothing is clamped and nothing underflows, so the worst mistakes
    keep their gradient. Infinite scores are left out like padding.

    Args:
        method: `"odd_even"`, `"bitonic"`, `"neural_sort"` or `"soft_sort"`.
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

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        method, n = self._method(), scores.shape[1]
        check_memory(method, "loss", scores, fused=False)
        absent = scores.isinf() if mask is None else scores.isinf() | ~mask
        absent, order = absent.sort(dim=1, stable=True)
        x, labels, real = scores.gather(1, order).masked_fill(absent, 0), labels.gather(1, order), ~absent
        count = real.sum(1, keepdim=True)
        # A group is named by its first rank, which is the number of lower labels. Padding is in group n.
        lower = (labels.unsqueeze(1) < labels.unsqueeze(2)) & real.unsqueeze(1)
        groups = lower.sum(2).masked_fill(absent, n)
        right = groups.sort(1)[0].unsqueeze(1) == torch.arange(n, device=x.device).unsqueeze(1)
        log_mass = method.log_mass(x, count, groups)  # type: ignore[union-attr]
        total = with_own_gradient(log_mass, lambda log_mass: _log_likelihood(log_mass, right))
        graded, unknown = (groups % n).any(1), (real & (x + labels).isnan()).any(1)
        scale = -graded.to(x.dtype) / count.squeeze(1).clamp(min=1) ** 2
        return total * scale.masked_fill(unknown, math.nan)

    def _on_host(self, scores: Tensor, labels: Tensor, mask: Tensor | None, gradient: bool) -> Found:
        method = self._method()
        check_memory(method, "loss", scores, fused=True)
        return ranking_loss(method, LabelledLists.of(method, scores, labels, mask), gradient)[:2]

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(temperature := self.temperature, Tensor):
            mask = ~scores.isinf() if mask is None else mask & ~scores.isinf()
            scores = torch.where(mask, scores, 0) * stretch(self._method(), temperature.reshape(()), scores)
        return super()._reduced(scores, labels, mask)

    def derivatives(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Derivatives:
        """Each list's loss and gradient, and a function from weights to the weighted sum of their Hessians.

        `NewtonLoss` calls this. It returns `None` where only autograd can answer. Lists with a NaN are left
        out of the sum.
        """
        scores, labels, mask, _ = self._arguments(scores, labels, mask)
        method = self._method()
        if not is_fusable(scores) or scores.numel() == 0:
            return None
        if isinstance(temperature := self.temperature, Tensor):
            if temperature.requires_grad:
                return None
            method = method._replace(temperature=temperature.item())
        check_memory(method, "loss", scores, fused=True)
        lists = LabelledLists.of(method, scores, labels, mask)
        losses, gradients, _ = ranking_loss(method, lists, True)

        def hessian_sum(weights: Tensor) -> Tensor:
            check_memory(method, "hessian", scores, fused=True)
            half = ranking_loss(method, lists, True, weights.numpy(force=True).astype(np.float64))[2]
            return torch.from_numpy((half + half.T).astype(losses.dtype))

        shape = scores.shape
        return (
            torch.from_numpy(losses.reshape(shape[:-1])),
            torch.from_numpy(gradients.reshape(shape)),
            hessian_sum,
        )

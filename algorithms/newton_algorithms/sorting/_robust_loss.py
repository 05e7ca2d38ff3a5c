"""A ranking loss that levels off for lists that are far from right."""

import torch
from torch import Tensor, nn

from .._arguments import REDUCTIONS, check_choice, promote, reduce
from ._list_loss import Derivatives
from ._methods import Temperature
from ._ranking_loss import RankingLoss


class RobustRankingLoss(nn.Module):
    """c · arctan(ℓ/c) of each list's `RankingLoss` ℓ, where c is half the loss of a uniform guess.

    Under NeuralSort, SoftSort or a logistic network, one misread item costs in proportion to its distance,
    and a few such lists drown the fine order of the rest. Here a list's gradient is divided by 1 + (ℓ/c)².
    So lists that are very wrong teach almost nothing: start from scores within a few temperatures of each
    other. Do not use it with Cauchy networks, whose tails are heavy already: it makes them worse.
    The arguments are `RankingLoss`'s.

    Examples:
        Two tied items have ℓ = log 2 = 2c:

        >>> RobustRankingLoss()(torch.zeros(2), torch.tensor([0, 1]))
        tensor(0.3837)
    """

    output_dims = 1

    def __init__(
        self,
        method: str = "soft_sort",
        *,
        temperature: Temperature = 0.1,
        distribution: str = "logistic",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.unbounded = RankingLoss(
            method, temperature=temperature, distribution=distribution, reduction="none"
        )
        self.reduction = reduction

    def forward(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Score lists (..., n). A higher label asks for a higher score; `mask` is True for real items."""
        scores, dtype = promote("scores", scores)
        losses, knee = self.unbounded(scores, labels, mask), _knee(scores, mask)
        return reduce(knee * torch.atan(losses / knee), self.reduction).to(dtype)

    def derivatives(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Derivatives:
        """The chain rule on `RankingLoss.derivatives`."""
        if (offer := self.unbounded.derivatives(scores, labels, mask)) is None:
            return None
        losses, gradients, hessian_sum = offer
        knee = _knee(scores.to(losses.dtype), mask)
        ratio = losses / knee
        slope = 1 / (1 + ratio.square())

        def robust_hessian_sum(weights: Tensor) -> Tensor:
            rows = (gradients * slope.unsqueeze(-1)).reshape(len(weights), -1).nan_to_num()
            bend = weights * (2 * ratio / knee).flatten().nan_to_num()
            return hessian_sum(weights * slope.flatten()) - rows.T @ (bend.unsqueeze(1) * rows)

        return knee * ratio.atan(), gradients * slope.unsqueeze(-1), robust_hessian_sum


def _knee(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Half the binary entropy of 1/n, for each list's n real items."""
    real = ~scores.isinf() if mask is None else mask & ~scores.isinf()
    chance = 1 / real.sum(-1).clamp(min=2).to(scores.dtype)
    return -(chance * chance.log() + (1 - chance) * torch.log1p(-chance)) / 2

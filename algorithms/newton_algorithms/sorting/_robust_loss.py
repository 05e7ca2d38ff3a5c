"""A ranking loss that levels off for lists that are far from right."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._list_loss import Derivatives, Found
from ._methods import Temperature
from ._ranking_loss import RankingLoss


class RobustRankingLoss(RankingLoss):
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

    def __init__(
        self,
        method: str = "soft_sort",
        *,
        temperature: Temperature = 0.1,
        distribution: str = "logistic",
        reduction: str = "mean",
    ) -> None:
        super().__init__(method, temperature=temperature, distribution=distribution, reduction=reduction)

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        losses = super()._losses(scores, labels, mask)
        knee = _knee(torch, _counts(scores, mask).to(losses.dtype))
        return knee * torch.atan(losses / knee)

    def _on_host(self, scores: Tensor, labels: Tensor, mask: Tensor | None, gradient: bool) -> Found:
        if (found := super()._on_host(scores, labels, mask, gradient)) is None:
            return None
        losses, gradients = found
        counts = _counts(scores.numpy(force=True), None if mask is None else mask.numpy())
        knee = _knee(np, counts.ravel().astype(losses.dtype))
        angle = np.atan2(losses, knee)
        if gradient:
            gradients *= np.square(knee / np.hypot(losses, knee))[:, None]
        return knee * angle, gradients

    def derivatives(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Derivatives:
        """The chain rule on `RankingLoss.derivatives`."""
        if (offer := super().derivatives(scores, labels, mask)) is None:
            return None
        losses, gradients, hessian_sum = offer
        knee = _knee(torch, _counts(scores, mask).to(losses.dtype))
        ratio = losses / knee
        slope = 1 / (1 + ratio.square())

        def robust_hessian_sum(weights: Tensor) -> Tensor:
            rows = (gradients * slope.unsqueeze(-1)).reshape(len(weights), -1).nan_to_num()
            bend = weights * (2 * ratio / knee).flatten().nan_to_num()
            return hessian_sum(weights * slope.flatten()) - rows.T @ (bend.unsqueeze(1) * rows)

        return knee * ratio.atan(), gradients * slope.unsqueeze(-1), robust_hessian_sum


def _counts(scores: Any, mask: Any) -> Any:
    """How many items of each list take part, for tensors or arrays."""
    finite = abs(scores) < math.inf
    return (finite if mask is None else finite & mask).sum(-1)


def _knee(library: ModuleType, counts: Any) -> Any:
    """Half the binary entropy of 1/n, in torch or NumPy."""
    chance = 1 / library.where(counts < 2, 2, counts)
    return -(chance * library.log(chance) + (1 - chance) * library.log1p(-chance)) / 2

"""A ranking loss that levels off for lists that are far from right."""

from functools import cache

import torch
from torch import Tensor

from .._methods import Temperature
from .._padding import Lists, left_out
from .._request import Request
from ._list_loss import IGNORE_INDEX, Derivatives, fused_by
from ._ranking import RankingLoss, cross_entropy


def _knee(counts: Tensor) -> Tensor:
    """Half the binary entropy of 1/n."""
    chance = 1 / counts.clamp(min=2)
    return -(chance * chance.log() + (1 - chance) * (-chance).log1p()) / 2


@cache  # for good, since a CUDA graph may hold the address
def _knees(bits: int, scale: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each count of up to this many bits. Scaling both the loss and the knee scales the result."""
    return (scale * _knee(torch.arange(2**bits, dtype=dtype, device="cpu"))).to(device)


def _evaluate(loss: RankingLoss, lists: Lists, request: Request) -> Derivatives | None:
    """The chain rule on the cross-entropy's kernel."""
    if (found := cross_entropy(loss, lists, request)) is None:
        return None
    losses, gradients, hessian_sum, counts = found
    knee = _knees(gradients.shape[1].bit_length(), request.scale, losses.dtype, losses.device).take(counts)
    ratio = losses / knee
    divisor = ratio.square().add_(1)
    gradients = gradients / divisor.unsqueeze(1)

    def levelled_hessian_sum(weights: Tensor) -> Tensor:
        rows, curvature = gradients.nan_to_num(), weights * (2 * losses / knee.square()).nan_to_num()
        return hessian_sum((weights / divisor).nan_to_num()) - rows.T @ (curvature.unsqueeze(1) * rows)

    return knee * ratio.atan(), gradients, levelled_hessian_sum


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
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(
            method,
            temperature=temperature,
            distribution=distribution,
            reduction=reduction,
            ignore_index=ignore_index,
        )

    @fused_by(_evaluate)
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        knee = _knee((~left_out(scores, mask)).sum(1).to(scores.dtype))
        return knee * torch.atan(super()._losses(scores, labels, mask, weights) / knee)

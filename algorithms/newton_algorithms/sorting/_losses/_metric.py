"""What the relaxations of ranking metrics have in common."""

import torch
from torch import Tensor

from .._methods import Temperature
from .._padding import masked
from ._list_loss import IGNORE_INDEX, ListLoss
from ._misplacement import misplacement


class MetricLoss(ListLoss):
    """A metric is bounded, so it gives up on an item far out of place. `_misplacement` does not."""

    standardised_temperature = 0.2

    def __init__(
        self,
        method: str | None = None,
        *,
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(method, temperature, distribution, reduction, ignore_index)

    def _misplacement(
        self, scores: Tensor, gains: Tensor, mask: Tensor | None, weights: Tensor | None
    ) -> Tensor | float:
        return misplacement(scores, gains, mask, weights)[0] if self._standardises else 0.0


def relevance(labels: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """1 for each real item with a positive label, NaN for a NaN, and otherwise 0."""
    return masked(labels.detach().to(dtype), mask).clamp(0, 1).ceil()


def weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    return x if weights is None else x * weights


def mean_over(relevant: Tensor, terms: Tensor, weights: Tensor | None) -> Tensor:
    """Of the relevant items' weighted terms, or 0 if there are none."""
    return (weighted(relevant, weights) * terms).sum(1) / relevant.sum(1).clamp(min=1)

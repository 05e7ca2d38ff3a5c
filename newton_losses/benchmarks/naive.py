"""The published baseline: plain float32 binary cross-entropy on the permutation matrix."""

from functools import lru_cache

import torch
from diffsort import DiffSortNet
from torch import Tensor, nn

from .._core.bounds import clamp_beyond


@lru_cache(maxsize=8)
def _network(method: str, n: int, temperature: float, distribution: str, device: torch.device) -> DiffSortNet:
    if method == "bitonic" and n & (n - 1):
        raise ValueError(f"diffsort's bitonic network is sure to sort only when n is a power of two; got {n}")
    return DiffSortNet(method, n, device=device, steepness=1 / temperature, distribution=distribution)


def _logits(method: str, scores: Tensor) -> Tensor:
    """NeuralSort and SoftSort as their papers write them, so that the baseline owes nothing to our code."""
    row = scores.unsqueeze(-2)
    if method == "soft_sort":
        return -(scores.sort(dim=-1).values.unsqueeze(-1) - row).abs()
    n = scores.shape[-1]
    slopes = torch.arange(1 - n, n, 2, dtype=scores.dtype, device=scores.device).unsqueeze(-1)
    return slopes * row - (row - row.mT).abs().sum(-2, keepdim=True)


class NaiveRankingLoss(nn.Module):
    """As `RankingLoss`, but with its gradient spikes left in, and on diffsort itself for the networks."""

    def __init__(
        self,
        method: str = "odd_even",
        *,
        temperature: float = 0.1,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.method, self.temperature, self.distribution = method, temperature, distribution
        self.reduction = reduction

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        n = scores.shape[-1]
        if self.method in ("odd_even", "bitonic"):
            network = _network(self.method, n, self.temperature, self.distribution, scores.device)
            matrix = network(scores)[1].mT
        else:
            matrix = (_logits(self.method, scores) / self.temperature).softmax(-1)
        truth = torch.eye(n, dtype=matrix.dtype, device=matrix.device)[labels.argsort(dim=-1, stable=True)]
        # Rounding can leave an entry just above 1, which torch refuses.
        return nn.functional.binary_cross_entropy(clamp_beyond(matrix, 0, 1), truth, reduction=self.reduction)

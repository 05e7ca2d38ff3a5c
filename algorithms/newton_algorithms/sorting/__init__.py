"""Differentiable sorting and ranking."""

from ._metric_losses import NDCGLoss, SpearmanLoss, TopKLoss
from ._operators import soft_permutation, soft_rank, soft_sort, soft_topk
from ._ranking_loss import RankingLoss

__all__ = [
    "NDCGLoss",
    "RankingLoss",
    "SpearmanLoss",
    "TopKLoss",
    "soft_permutation",
    "soft_rank",
    "soft_sort",
    "soft_topk",
]

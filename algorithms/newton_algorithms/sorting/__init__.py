"""Differentiable sorting and ranking."""

from ._metric_losses import NDCGLoss, SpearmanLoss
from ._operators import soft_permutation, soft_rank, soft_sort, soft_topk
from ._ranking_loss import RankingLoss
from ._robust_loss import RobustRankingLoss
from ._top_k_loss import TopKLoss

__all__ = [
    "NDCGLoss",
    "RankingLoss",
    "RobustRankingLoss",
    "SpearmanLoss",
    "TopKLoss",
    "soft_permutation",
    "soft_rank",
    "soft_sort",
    "soft_topk",
]

"""Differentiable sorting and ranking."""

from ._losses._metrics import NDCGLoss, SpearmanLoss
from ._losses._ranking import RankingLoss
from ._losses._robust import RobustRankingLoss
from ._losses._top_k import TopKLoss
from ._operators import soft_permutation, soft_rank, soft_sort, soft_topk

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

"""Differentiable sorting and ranking."""

from ._losses._ndcg import NDCGLoss
from ._losses._ranking import RankingLoss
from ._losses._retrieval import AveragePrecisionLoss, RecallLoss, ReciprocalRankLoss
from ._losses._robust import RobustRankingLoss
from ._losses._spearman import SpearmanLoss
from ._losses._top_k import TopKLoss
from ._operators import soft_permutation, soft_quantile, soft_rank, soft_sort, soft_topk

__all__ = [
    "AveragePrecisionLoss",
    "NDCGLoss",
    "RankingLoss",
    "RecallLoss",
    "ReciprocalRankLoss",
    "RobustRankingLoss",
    "SpearmanLoss",
    "TopKLoss",
    "soft_permutation",
    "soft_quantile",
    "soft_rank",
    "soft_sort",
    "soft_topk",
]

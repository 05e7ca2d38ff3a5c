"""Differentiable sorting, shortest paths, and gradients for any solver."""

from .paths import Graph, Grid, shortest_path, soft_shortest_path
from .smoothing import FenchelYoungLoss, SmoothedSquaredError, blackbox, imle, numpy_solver, smoothed
from .sorting import (
    NDCGLoss,
    RankingLoss,
    RobustRankingLoss,
    SpearmanLoss,
    TopKLoss,
    soft_permutation,
    soft_rank,
    soft_sort,
    soft_topk,
)

__all__ = [
    "FenchelYoungLoss",
    "Graph",
    "Grid",
    "NDCGLoss",
    "RankingLoss",
    "RobustRankingLoss",
    "SmoothedSquaredError",
    "SpearmanLoss",
    "TopKLoss",
    "blackbox",
    "imle",
    "numpy_solver",
    "shortest_path",
    "smoothed",
    "soft_permutation",
    "soft_rank",
    "soft_shortest_path",
    "soft_sort",
    "soft_topk",
]

"""The benchmark's losses: those through a sort, and as controls three standard ones through none."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from newton_algorithms import RankingLoss, RobustRankingLoss

from ..naive import NaiveRankingLoss


def _differences(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) - x.unsqueeze(-2)


def ranknet(scores: Tensor, labels: Tensor, *, temperature: float) -> Tensor:
    """The logistic loss of each pair's order (Burges et al., 2005)."""
    return (softplus(-_differences(scores / temperature)) * (_differences(labels) > 0)).mean()


def listmle(scores: Tensor, labels: Tensor, *, temperature: float) -> Tensor:
    """The Plackett-Luce negative log-likelihood of the true order (Xia et al., 2008)."""
    rising = (scores / temperature).gather(-1, labels.argsort(dim=-1, stable=True))
    return (rising.logcumsumexp(-1) - rising).mean()


def pairwise_cauchy(scores: Tensor, labels: Tensor, *, temperature: float) -> Tensor:
    """−log of the Cauchy probability of each pair's order, divided by how many ranks lie between them."""
    above = _differences(labels) > 0
    weights = above / _differences(above.sum(-1)).clamp(min=1)
    gaps = _differences(scores / temperature)
    return -(weights * (torch.atan2(torch.ones_like(gaps), -gaps) / math.pi).log()).mean()


SORTING_LOSSES = {"stable": RankingLoss, "robust": RobustRankingLoss, "naive": NaiveRankingLoss}
CONTROLS = {"ranknet": ranknet, "listmle": listmle, "pairwise_cauchy": pairwise_cauchy}

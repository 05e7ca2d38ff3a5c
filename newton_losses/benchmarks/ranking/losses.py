"""The losses that a scorer can be trained with."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from newton_algorithms import NDCGLoss, RankingLoss, SpearmanLoss


def listwise_softmax(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """The plain listwise loss: the cross-entropy from each list's gains to the softmax of its scores."""
    best = labels.amax(-1, keepdim=True)
    gains = nn.functional.normalize((torch.exp2(labels - best) - torch.exp2(-best)) * mask, p=1, dim=-1)
    log_p = scores.masked_fill(~mask, -math.inf).log_softmax(-1).masked_fill(~mask, 0)
    return -(gains * log_p).sum(-1).mean()


# Each makes a loss from a sorting method and a temperature.
LOSSES: dict[str, Callable[..., Callable[..., Tensor]]] = {
    "ndcg": NDCGLoss,
    "ranking": RankingLoss,
    "spearman": SpearmanLoss,
    "softmax": lambda method, temperature: listwise_softmax,
}

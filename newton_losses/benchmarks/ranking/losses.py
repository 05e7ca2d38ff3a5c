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


# Each makes a loss from a sorting method, a temperature and NDCG's cutoff.
LOSSES: dict[str, Callable[[str, float, int | None], Callable[..., Tensor]]] = {
    "ndcg": lambda method, temperature, k: NDCGLoss(method=method, temperature=temperature, k=k),
    "ranking": lambda method, temperature, k: RankingLoss(method, temperature=temperature),
    "spearman": lambda method, temperature, k: SpearmanLoss(method, temperature=temperature),
    "softmax": lambda method, temperature, k: listwise_softmax,
}

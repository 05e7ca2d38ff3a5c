"""A relaxation of top-k accuracy, as a loss."""

import torch
from torch import Tensor

from newton_losses._core.arguments import check_count
from newton_losses._core.torch_private import is_concrete

from .._methods import Temperature, require_matrix
from .._methods._distributions import LOG_ZERO
from .._padding import masked
from .._rank_weights import AmongTop
from ._list_loss import ListLoss


class TopKLoss(ListLoss):
    """Top-k classification: −log of the true class's mass on the top k ranks, averaged over the true classes.

    The mass is from `soft_permutation`, capped at 1, and its logarithm is exact however far down the class
    is. A list without a true class has loss 0.

    Labels are either class indices, shaped like the scores without their last axis, or flags shaped like the
    scores, which are nonzero for each true class.

    Args:
        k: How many guesses are allowed.
        method: Any method of `soft_permutation`.
        temperature: As in `soft_permutation`. A `Parameter` is learned.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.

    Examples:
        Class 2 ties for second place, so it is half inside the top two:

        >>> TopKLoss(2, "neural_sort")(torch.tensor([9.0, 1.0, 1.0, -5.0]), torch.tensor(2))
        tensor(0.6931)
    """

    def __init__(
        self,
        k: int,
        method: str = "bitonic",
        *,
        temperature: Temperature = 0.1,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        check_count("k", k)
        require_matrix(method, "TopKLoss", "soft_topk with a loss of your own")
        super().__init__(method, temperature, distribution, reduction)
        self.k = k

    def _check(self, scores: Tensor, labels: Tensor) -> Tensor:
        if not isinstance(labels, Tensor) or labels.is_complex() or labels.shape != scores.shape[:-1]:
            return super()._check(scores, labels)
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"class indices must be integers; got {labels.dtype}")
        n = scores.shape[-1]
        flags = labels.unsqueeze(-1) == torch.arange(n, device=labels.device)
        known = flags.any(-1)
        if not (labels.is_cpu and is_concrete(labels)):
            return flags / known.unsqueeze(-1)  # NaN for an unknown class
        if not known.all():
            raise ValueError(f"class indices must be from 0 to {n - 1}; got {labels[~known][0].item()}")
        return flags

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        true = masked(labels.to(scores.dtype), mask).clamp(-1, 1).abs().ceil()  # keeps a NaN
        logs = self._operation("log_top", AmongTop(self.k), self.k).apply(scores, mask).clamp(LOG_ZERO, 0)
        return (logs * true).sum(1) / -true.sum(1).clamp(min=1)

"""A relaxation of top-k accuracy, as a loss."""

import torch
from torch import Tensor

from newton_losses._core.arguments import check_count

from ..._backends import kernels
from .._methods import Temperature, require_matrix, resolve_names
from .._methods._distributions import LOG_ZERO
from .._padding import Lists
from .._rank_weights import AmongTop
from .._request import Request
from ._list_loss import IGNORE_INDEX, ListLoss, fused_by
from ._metric import mean_over, relevance


def _evaluate(loss: "TopKLoss", lists: Lists, request: Request) -> tuple | None:
    """A back end's losses and gradients. It has no Hessian."""
    if request.order == 2 or isinstance(loss.temperature, Tensor):
        return None
    (x, labels, mask), method = lists, loss._operation("log_top").method
    kernel = kernels("sorting", x.device.type).get((type(method), "top_k_loss"))
    if kernel is None or (labels.is_floating_point() and labels.isnan().any()):
        return None
    return kernel(method, (x, labels if labels.dtype == torch.bool else labels > 0, mask), loss.k, request)


class TopKLoss(ListLoss):
    """Top-k classification: −log of the true class's mass on the top k ranks, averaged over the true classes.

    The mass is from `soft_permutation`, capped at 1, and its logarithm is exact however far down the class
    is. Labels are class indices, or else positive for each true class. A list without a true class has
    loss 0. A weight multiplies its class's term.

    Args:
        k: How many guesses are allowed.
        method: Any method of `soft_permutation`: `"laplace"`, or `"bitonic"` if a distribution is named.
        temperature: In the units of the scores. A `Parameter` is learned. By default it follows each list's
            deviation.
        distribution: As in `soft_permutation`.
        reduction: `"mean"` or `"sum"` over the lists, or `"none"`.
        ignore_index: The class index of a list to skip.

    Examples:
        Class 2 ties for second place, so it is half inside the top two:

        >>> TopKLoss(2, temperature=0.1)(torch.tensor([9.0, 1.0, 1.0, -5.0]), torch.tensor(2))
        tensor(0.6931)
    """

    def __init__(
        self,
        k: int,
        method: str | None = None,
        *,
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        check_count("k", k)
        method, distribution = resolve_names(method, distribution, "bitonic")
        require_matrix(method, "TopKLoss", "RecallLoss")
        super().__init__(method, temperature, distribution, reduction, ignore_index)
        self.k = k
        # A wider top leaves more true classes safely inside it, where a sharp loss stops teaching.
        self.standardised_temperature = 0.4 * min(k, 10) ** 0.15

    @fused_by(_evaluate)
    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        logs = self._operation("log_top", AmongTop(self.k), self.k).apply(scores, mask)
        return mean_over(relevance(labels, mask, scores.dtype), -logs.clamp(LOG_ZERO, 0), weights)

"""What the losses on lists have in common: their options, their checks, and their shapes."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_shape, promote, reduce
from newton_losses._core.autograd import fused
from newton_losses._core.torch_private import is_concrete

from .._methods import Temperature, choose_method
from .._operation import Operation
from .._padding import Lists, check_mask
from .._rank_weights import RankWeights

# Each list's loss and gradient, and the function from a weight for each list to Σ wᵢHᵢ.
Derivatives = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]


def fused_by(evaluate: Callable[..., Any]) -> Callable[[Callable[..., Tensor]], Any]:
    """Ties a `_losses` to a kernel for the same formula, so that an override leaves the kernel behind.

    `evaluate` takes the loss, its `Lists`, the highest order of derivative wanted, and a factor for the
    results. It returns `Derivatives`, or None to leave the call to the formula.
    """

    def decorate(formula: Callable[..., Tensor]) -> Any:
        def losses(loss: Any, x: Tensor, labels: Tensor, mask: Any, reduction: str = "none") -> Tensor:
            def definition(x: Tensor) -> Tensor:
                return reduce(formula(loss, x, labels, mask), reduction)

            def pull_back(cotangent: Tensor) -> Tensor:
                return gradients * (cotangent.unsqueeze(1) if reduction == "none" else cotangent)

            order = int(x.requires_grad and torch.is_grad_enabled())
            scale = 1 / x.shape[0] if reduction == "mean" else 1.0
            if not is_concrete(x) or (found := evaluate(loss, (x, labels, mask), order, scale)) is None:
                return definition(x)
            values, gradients = found[:2]
            return fused(x, (values if reduction == "none" else values.sum(), pull_back), definition)

        losses.evaluate = evaluate  # type: ignore[attr-defined]
        return losses

    return decorate


class ListLoss(nn.Module):
    """A loss for each list along the last axis. A subclass writes its formula in `_losses`."""

    output_dims = 1

    def __init__(
        self,
        method: str,
        temperature: Temperature = None,
        distribution: str = "cauchy",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        choose_method(method, temperature, distribution)
        check_choice("reduction", reduction, REDUCTIONS)
        self.method, self.distribution, self.reduction = method, distribution, reduction
        if isinstance(temperature, Tensor) and not isinstance(temperature, nn.Parameter):
            self.register_buffer("temperature", temperature)
        else:
            self.temperature = temperature

    def extra_repr(self) -> str:
        return f"{self.method!r}, temperature={self.temperature}, distribution={self.distribution!r}"

    def _operation(self, name: str, weigh: RankWeights | None = None, *options: int) -> Operation:
        return Operation(name, (self.method, self.temperature, self.distribution), weigh, *options)

    def _check(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the labels, shaped like the scores."""
        check_shape("labels", labels, scores.shape)
        return labels

    def _lists(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Lists:
        """Check the arguments, and give them one batch axis."""
        if scores.ndim == 0:
            raise ValueError("scores must have an axis for the list; got a scalar")
        labels, mask = self._check(scores, labels), check_mask(mask, scores)
        if scores.ndim == 2:
            return scores, labels, mask
        flat = (math.prod(scores.shape[:-1]), scores.shape[-1])
        return scores.reshape(flat), labels.reshape(flat), None if mask is None else mask.reshape(flat)

    def _losses(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        """The losses (B,) of non-empty lists (B, n)."""
        raise NotImplementedError

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
        formula: Any = type(self)._losses
        if hasattr(formula, "evaluate"):  # reducing inside the fused call saves a node of the graph
            return formula(self, scores, labels, mask, reduction=self.reduction)
        return reduce(self._losses(scores, labels, mask), self.reduction)

    def forward(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Score lists (..., n). A higher label asks for a higher score; `mask` is True for real items."""
        scores, dtype = promote("scores", scores)
        lists = self._lists(scores, labels, mask)
        loss = self._reduced(*lists) if scores.numel() else reduce(scores.sum(-1), self.reduction)
        loss = loss.reshape(scores.shape[:-1]) if self.reduction == "none" and scores.ndim != 2 else loss
        return loss if loss.dtype == dtype else loss.to(dtype)

    def derivatives(self, scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Derivatives | None:
        """Each list's loss and gradient, and a function from weights to the weighted sum of their Hessians.

        `NewtonLoss` calls this. It returns `None` where only autograd can answer. Lists with a NaN or a
        weight of zero are left out of the sum.
        """
        scores, evaluate = promote("scores", scores)[0], getattr(self._losses, "evaluate", None)
        if evaluate is None or not is_concrete(scores) or not scores.numel():
            return None
        loss = self
        if isinstance(self.temperature, Tensor):
            if self.temperature.requires_grad:
                return None
            loss = copy.copy(self)
            vars(loss)["temperature"] = self.temperature.item()
        if (found := evaluate(loss, self._lists(scores, labels, mask), 2, 1.0)) is None:
            return None
        return found[0].view(scores.shape[:-1]), found[1].view_as(scores), found[2]

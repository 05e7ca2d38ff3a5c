"""What the losses on lists have in common: their options, their checks, and their shapes."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, promote, reduce
from newton_losses._core.autograd import fused
from newton_losses._core.torch_private import backward_keeps_graph, is_concrete

from .._methods import METHODS, Laplace, Temperature, choose_method, resolve_names
from .._operation import Operation
from .._padding import Lists
from .._rank_weights import RankWeights
from .._request import Request
from .._spread import standardising_factor
from ._arguments import is_readable, read_lists, read_weights

IGNORE_INDEX = -100  # as in torch's cross-entropy

# Each list's loss and gradient, and the function from a weight for each list to Σ wᵢHᵢ.
Derivatives = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]
Evaluate = Callable[[Any, Lists, Request], Any]


def _is_constant(weights: Tensor) -> bool:
    return is_concrete(weights) and not weights.requires_grad


def fused_by(evaluate: Evaluate) -> Callable[[Callable[..., Tensor]], Any]:
    """Ties a `_losses` to a kernel for the same formula, so that an override leaves the kernel behind.

    `evaluate` takes the loss, its `Lists` and a `Request`. It returns `Derivatives`, or None to leave the
    call to the formula.
    """

    def decorate(formula: Callable[..., Tensor]) -> Any:
        def losses(
            loss: Any,
            x: Tensor,
            labels: Tensor,
            mask: Any,
            weights: Any = None,
            reduction: str = "none",
            standardise: bool = False,
        ) -> Tensor:
            def definition(x: Tensor) -> Tensor:
                x = x * standardising_factor(x, mask) if standardise else x
                return reduce(formula(loss, x, labels, mask, weights), reduction)

            def pull_back(cotangent: Tensor) -> Tensor:
                if reduction == "none":
                    return gradients * cotangent.unsqueeze(1)
                if not gradients.is_cpu or backward_keeps_graph():
                    return gradients * cotangent
                # Nothing will read the gradients again, so they need no copy.
                return gradients if cotangent.item() == 1 else gradients.mul_(cotangent)

            if not is_concrete(x) or (weights is not None and not _is_constant(weights)):
                return definition(x)
            order = int(x.requires_grad and torch.is_grad_enabled())
            request = Request(order, 1 / x.shape[0] if reduction == "mean" else 1.0, weights, standardise)
            if (found := evaluate(loss, (x, labels, mask), request)) is None:
                return definition(x)
            values, gradients = found[:2]
            return fused(x, (values if reduction == "none" else values.sum(), pull_back), definition)

        losses.evaluate = evaluate  # type: ignore[attr-defined]
        return losses

    return decorate


class ListLoss(nn.Module):
    """A loss for each list along the last axis. A subclass writes its formula in `_losses`."""

    output_dims = 1
    temperature: Temperature
    reduction: str
    ignore_index: int
    # If set, then under the default temperature `_losses` gets standardised scores, and this is Laplace's τ.
    standardised_temperature: float | None = None

    def __init__(
        self,
        method: str | None = None,
        temperature: Temperature = None,
        distribution: str | None = None,
        reduction: str = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__()
        self.method, self.distribution = resolve_names(method, distribution)
        choose_method(self.method, temperature, self.distribution)
        check_choice("reduction", reduction, REDUCTIONS)
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, Integral):
            raise TypeError(f"ignore_index must be an integer; got {ignore_index!r}")
        self.reduction, self.ignore_index = reduction, ignore_index
        if isinstance(temperature, Tensor) and not isinstance(temperature, nn.Parameter):
            self.register_buffer("temperature", temperature)
        else:
            self.temperature = temperature

    def extra_repr(self) -> str:
        return f"{self.method!r}, temperature={self.temperature}, distribution={self.distribution!r}"

    @property
    def _standardises(self) -> bool:
        return self.temperature is None and self.standardised_temperature is not None

    def _operation(self, name: str, weigh: RankWeights | None = None, *options: int) -> Operation:
        temperature = self.temperature
        if temperature is None and issubclass(METHODS[self.method], Laplace):
            temperature = self.standardised_temperature
        return Operation(name, (self.method, temperature, self.distribution), weigh, *options)

    def _losses(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None = None
    ) -> Tensor:
        """The losses (B,) of non-empty lists (B, n). `weights` is passed only if the user gave some."""
        raise NotImplementedError

    def _reduced(self, scores: Tensor, labels: Tensor, mask: Tensor | None, *weights: Tensor) -> Tensor:
        formula: Any = type(self)._losses
        if hasattr(formula, "evaluate"):  # scaling and reducing in the fused call saves nodes of the graph
            return formula(
                self, scores, labels, mask, *weights, reduction=self.reduction, standardise=self._standardises
            )
        scores = scores * standardising_factor(scores, mask) if self._standardises else scores
        return reduce(self._losses(scores, labels, mask, *weights), self.reduction)

    def _counted_fraction(self, mask: Tensor | None, dtype: torch.dtype) -> Tensor | float | None:
        """The divisor, unless it is 1, that takes the lists that are all padding out of a mean."""
        if mask is None or self.reduction != "mean":
            return None
        if not is_readable(mask):
            return mask.any(1).mean(dtype=dtype).clamp(min=1 / len(mask))
        counted = int(mask.any(1).count_nonzero())
        return None if counted in (0, len(mask)) else counted / len(mask)

    def forward(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Tensor:
        """Score lists (..., n).

        Args:
            scores: The list is the last axis.
            labels: Shaped like the scores, where a higher label asks for a higher score. Or one class index
                for each list, which gives that item the label 1 and the others 0.
            mask: True for real items. A list with none does not count in a mean.
            weights: A weight of at least 0 for each item, which broadcasts to the scores.
        """
        scores, dtype = promote("scores", scores)
        lists = read_lists(scores, labels, mask, self.ignore_index)
        item_weights = () if weights is None else (read_weights(weights, scores.shape, lists),)
        if scores.numel():
            loss = self._reduced(*lists, *item_weights)
            if (fraction := self._counted_fraction(lists[2], scores.dtype)) is not None:
                loss = loss / fraction
        else:
            loss = scores.sum(-1) if self.reduction == "none" else scores.sum()
        loss = loss.reshape(scores.shape[:-1]) if self.reduction == "none" and scores.ndim != 2 else loss
        return loss if loss.dtype == dtype else loss.to(dtype)

    def derivatives(
        self, scores: Tensor, labels: Tensor, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Derivatives | None:
        """Each list's loss and gradient, and a function from weights to the weighted sum of their Hessians.

        `NewtonLoss` calls this. It returns `None` where only autograd can answer. Lists with a NaN or a
        weight of zero are left out of the sum. Under a mean, all three are scaled so that their mean over
        all lists is the mean over those that count.
        """
        scores, evaluate = promote("scores", scores)[0], getattr(self._losses, "evaluate", None)
        if evaluate is None or weights is not None or not is_concrete(scores) or not scores.numel():
            return None
        loss = self
        if isinstance(self.temperature, Tensor):
            if self.temperature.requires_grad or not is_readable(self.temperature):
                return None
            loss = copy.copy(self)
            vars(loss)["temperature"] = self.temperature.item()
        lists = read_lists(scores, labels, mask, self.ignore_index)
        if (found := evaluate(loss, lists, Request(2, 1.0, None, self._standardises))) is None:
            return None
        if (fraction := self._counted_fraction(lists[2], scores.dtype)) is not None:
            found = _scaled(found, 1 / fraction)
        if scores.ndim == 2:
            return found[:3]
        return found[0].view(scores.shape[:-1]), found[1].view_as(scores), found[2]


def _scaled(found: Derivatives, factor: Tensor | float) -> Derivatives:
    return found[0] * factor, found[1] * factor, lambda weights: found[2](weights * factor)

"""Ties a loss's formula to a kernel that computes the same in one pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from newton_losses._core.arguments import reduce
from newton_losses._core.autograd import fused
from newton_losses._core.torch_private import is_concrete

# Each list's loss and gradient, and the function from a weight for each list to Σ wᵢHᵢ.
Derivatives = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]
# Takes the formula's arguments and the highest order of derivative wanted. None leaves it to the formula.
Evaluate = Callable[[Any, Tensor, Tensor, Tensor | None, int], Derivatives | None]


def fused_by(evaluate: Evaluate) -> Callable[[Callable[..., Tensor]], Any]:
    """Decorates a loss's `_losses`. The kernel belongs to that function, so an override leaves it behind."""

    def decorate(formula: Callable[..., Tensor]) -> Any:
        def losses(
            loss: Any, scores: Tensor, labels: Tensor, mask: Tensor | None, reduction: str = "none"
        ) -> Tensor:
            def definition(x: Tensor) -> Tensor:
                return reduce(formula(loss, x, labels, mask), reduction)

            def pull_back(cotangent: Tensor) -> Tensor:
                if reduction == "none":
                    return gradients * cotangent.unsqueeze(1)
                return gradients * cotangent if reduction == "sum" else gradients * cotangent / count

            order, count = int(scores.requires_grad and torch.is_grad_enabled()), scores.shape[0]
            if not is_concrete(scores) or (found := evaluate(loss, scores, labels, mask, order)) is None:
                return definition(scores)
            values, gradients, _ = found
            return fused(scores, lambda _: (reduce(values, reduction), pull_back), definition)

        losses.evaluate = evaluate  # type: ignore[attr-defined]
        return losses

    return decorate

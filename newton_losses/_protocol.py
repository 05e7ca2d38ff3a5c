"""How a loss offers the wrapper its own derivatives."""

import inspect
from typing import Any, Protocol, runtime_checkable

from torch import Tensor


class HessianSum(Protocol):
    """The Hessians Hᵢ of a batch of N samples with m outputs each. Do no work until called."""

    def __call__(self, weights: Tensor, /) -> Tensor:
        """The m×m matrix Σ wᵢHᵢ. Many of the N weights may be zero."""


@runtime_checkable
class HessianProducts(HessianSum, Protocol):
    """Hessians that can also be applied without forming their matrix, which serves any m."""

    def multiply(self, weights: Tensor, vectors: Tensor, /) -> Tensor:
        """`vectors @ Σ wᵢHᵢ`, for vectors of shape (k, m)."""


@runtime_checkable
class FusedLoss(Protocol):
    """A loss that differentiates itself faster than autograd does. Results are the same either way.

    A subclass that overrides `forward` or `__call__`, but not `derivatives`, is another loss: it goes through
    autograd.

    Attributes:
        output_dims: How many trailing axes of `y` make one sample's output: 1 for a list, 2 for a grid.
            Any loss may set this alone, without `derivatives`.
    """

    output_dims: int

    def derivatives(self, y: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, HessianSum] | None:
        """Evaluate the loss at a detached `y` of N samples with m outputs each.

        Returns:
            Each sample's loss ℓᵢ, shaped like the batch axes; the gradient of each ℓᵢ (not of their mean),
                shaped like `y`; and their Hessians. `None` sends this call through autograd, as it must when
                a parameter or another argument needs a gradient.
        """


def offers_derivatives(loss_fn: object) -> bool:
    """Whether the loss is a `FusedLoss` whose derivatives are those of its own value."""
    if not isinstance(loss_fn, FusedLoss):
        return False
    owners = {found.name: found.defining_class for found in inspect.classify_class_attrs(type(loss_fn))}
    return not any(
        owner is not owners.get("derivatives") and issubclass(owner, owners.get("derivatives", object))
        for owner in (owners.get("forward", object), owners["__call__"])
    )

"""How a loss offers the wrapper its own derivatives."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

HessianSum = Callable[[Tensor], Tensor]


class FusedLoss(Protocol):
    """A loss that differentiates itself faster than autograd does. Results are the same either way.

    Attributes:
        output_dims: How many trailing axes of `y` make one sample's output: 1 for a list, 2 for a grid.
            Any loss may set this alone, without `derivatives`.

    Past 1,024 outputs the Hessian comes from autograd, unless the loss sets `matrix_free = True`. The
    function for Σ wᵢHᵢ must then have a method `multiply(weights, vectors)`, which is `vectors @ Σ wᵢHᵢ`.
    """

    output_dims: int

    def derivatives(self, y: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, HessianSum] | None:
        """Evaluate the loss at a detached `y` of N samples with m outputs each.

        Returns:
            Each sample's loss ℓᵢ, shaped like the batch axes; the gradient of each ℓᵢ (not of their mean),
                shaped like `y`; and a function, called only if needed, that maps N weights to the m×m matrix
                Σ wᵢHᵢ. `None` sends this call through autograd, as it must when a parameter or another
                argument needs a gradient.
        """

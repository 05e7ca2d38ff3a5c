"""One forward pass, and what its backward pass finds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._core.precision import has_float64
from ._core.torch_private import copy_on_write
from ._hessians import Hessians
from ._scalars import Scalar
from ._state import State

IGNORES_Y = "the loss does not depend on y through autograd: it ignores y, detaches it, or leaves torch"

# Fewer numbers than this are copied in a few microseconds.
_LEAST_SHARED = 2**15


def own_copy(y: Tensor) -> Tensor:
    """What a loss is given, so that it may work in place. A large copy is made only if it does."""
    return y.clone() if y.numel() < _LEAST_SHARED else copy_on_write(y)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a Newton direction cannot be differentiated (create_graph=True). Differentiate the wrapped "
            "loss, or the squared distance to NewtonLoss.target()."
        )


class Call:
    """A forward pass on outputs of `shape`, of which `batch_axes` leading axes are the batch.

    Attributes:
        rows: (N, m).
        divisor: What the reduction divides the sum of the samples' losses by.
        mask: The loss's argument of that name, if a numeric λ needs it to find the padding.
        loss: The reduced loss, where that is known.
        start: The state that the first backward pass met, which later ones reuse.
    """

    def __init__(
        self,
        shape: Sequence[int],
        batch_axes: int,
        reduction: str,
        training: bool,
        mask: Tensor | None = None,
    ) -> None:
        self.shape = shape = tuple(shape)  # a torch.Size is slow to slice
        self.batch_shape, self.output_shape = shape[:batch_axes], shape[batch_axes:]
        self.rows = math.prod(self.batch_shape), math.prod(self.output_shape)
        self.divisor = max(self.rows[0], 1) if reduction == "mean" else 1
        self.reduction, self.training, self.mask = reduction, training, mask
        self.loss: Tensor | None = None
        self.start: State | None = None

    # Even a `reshape` or a `to` that changes nothing takes a microsecond.
    def as_rows(self, gradient: Tensor) -> Tensor:
        return gradient if gradient.shape == self.rows else gradient.reshape(self.rows)

    def as_outputs(self, rows: Tensor, device: torch.device) -> Tensor:
        rows = rows if rows.device == device else rows.to(device)
        return rows if self.rows == self.shape else rows.reshape(self.shape)


class Gradients(NamedTuple):
    """The gradients gᵢ are `unit · rows`, which spares an ordinary step any pass to rescale them.

    Attributes:
        rows: (N, m), in the precision that they were computed in.
        hessians: Called only when the Hessians are needed.
        outputs: The y at which those are taken.
    """

    rows: Tensor
    unit: Scalar
    hessians: Callable[[], Hessians] | None = None
    outputs: Tensor | None = None

    def beside_float64(self) -> "Gradients":
        """On the host, if the device has no float64 for the step's statistics and solves."""
        return self if has_float64(self.rows) else self._replace(rows=self.rows.cpu())

"""One forward pass, and what its backward pass finds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ._core.precision import has_float64
from ._hessians import Hessians
from ._scalars import Scalar
from ._state import State


@dataclass(slots=True)
class Call:
    """A forward pass on outputs of `shape`, of which `batch_axes` leading axes are the batch.

    Attributes:
        mask: The loss's argument of that name, if a numeric λ needs it to find the padding.
        loss: The reduced loss, where that is known.
        start: The state that the first backward pass met, which later ones reuse.
        rows: (N, m).
    """

    shape: Sequence[int]
    batch_axes: int
    reduction: str
    training: bool
    mask: Tensor | None = None
    loss: Tensor | None = None
    start: State | None = None
    rows: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self.rows = math.prod(self.shape[: self.batch_axes]), math.prod(self.shape[self.batch_axes :])

    @property
    def divisor(self) -> int:
        """What the reduction divides the sum of the samples' losses by."""
        return max(self.rows[0], 1) if self.reduction == "mean" else 1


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

"""What a curvature is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._group import Group
from .._guard import Guard
from .._hessians import Hessians
from .._scalars import Condition, Scalar


class Problem(NamedTuple):
    """One batch.

    Attributes:
        rows: This process's gradients gᵢ over `unit`, as (N, m).
        shape: Of one sample's output.
        total: The sum of ‖gᵢ‖² over all processes, before any spike was capped.
        loss: The mean of ℓᵢ over all processes.
        counts: The number of rows of each process.
        hessians: Gives this process's Hessians, at a cost.
        outputs: This process's y, given with the Hessians.
    """

    rows: Tensor
    unit: Scalar
    shape: tuple[int, ...]
    total: Scalar
    loss: Scalar
    counts: list[int]
    group: Group
    hessians: Callable[[], Hessians] | None
    outputs: Tensor | None

    def gradients(self, divisor: float = 1.0) -> Tensor:
        """A float64 copy of the rows gᵢ / `divisor`."""
        rows, factor = self.rows, self.unit / divisor
        copy = rows.clone() if rows.dtype == torch.float64 else rows.double()
        return copy if (factor == 1) is True else copy.mul_(factor)


class Solution(NamedTuple):
    """The rows dᵢ, the λ that gave them, and a way to get C's eigenvalues."""

    directions: Tensor
    damping: Scalar
    eigenvalues: Callable[[], Tensor]


class Rule(Protocol):
    """A curvature's automatic damping, with what it remembers. Never changed in place."""

    @property
    def wants_hessians(self) -> bool:
        """Whether the next step may ask for them."""

    def step(self, problem: Problem, guard: Guard, learn: Condition) -> tuple[Solution, "Rule"]:
        """Directions in the units of `problem.rows`; and the rule after this batch, where `learn` holds."""

    def pack(self) -> Tensor:
        """A float64 vector on the CPU, of one length from the first step on."""

    def unpack(self, packed: Tensor) -> "Rule": ...

    def from_format_1(self, steps: float, mean_square: float) -> "Rule":
        """The rule to continue with, after `steps` steps whose mean ‖gᵢ‖² was `mean_square`."""

"""What a curvature is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._group import Group
from .._protocol import HessianSum
from .._scalars import Scalar
from .._state import State


class Problem(NamedTuple):
    """One batch.

    Attributes:
        gradients: This process's rows gᵢ, finite and in float64.
        squares: Their squared norms.
        total: The sum of the squared norms over all processes.
        counts: The number of rows of each process.
        damping: The paper's λ, or None for automatic damping.
        dtype: The precision that the derivatives were computed in.
    """

    gradients: Tensor
    squares: Tensor
    total: Scalar
    counts: list[int]
    group: Group
    damping: float | None
    indefinite: str
    state: State
    hessian: HessianSum | None
    dtype: torch.dtype


class Solution(NamedTuple):
    """The rows dᵢ, the λ that gave them, a way to get C's eigenvalues, and the state to continue from."""

    directions: Tensor
    damping: Scalar
    eigenvalues: Callable[[], Tensor]
    state: State

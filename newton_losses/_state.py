"""What automatic damping remembers between steps, and its stored form."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._scalars import Scalar, read, where

_FORMAT_VERSION = 1
_SCALARS = 7


class State(NamedTuple):
    """Never changed in place, so an old state is a snapshot.

    Attributes:
        steps: Steps taken with a finite, non-zero gradient.
        mean_square: Running mean of ‖gᵢ‖², with spikes capped.
        streak: How many batches in a row have been larger than their loss explains.
        least_loss: The least mean loss of a batch so far.
        excess_loss: Running mean of the loss above that.
        noise: Running distance between successive Hessians of unit norm.
        correction: Running mean of ‖dᵢ − gᵢ‖² before the trust region.
        previous: The last Hessian at unit norm, or its sketch, flattened. NaN stands for none.
    """

    steps: Scalar = 0.0
    mean_square: Scalar = 0.0
    streak: Scalar = 0.0
    least_loss: Scalar = math.inf
    excess_loss: Scalar = 0.0
    noise: Scalar = 1.0
    correction: Scalar = 0.0
    previous: Tensor | None = None

    def to(self, device: torch.device) -> "State":
        if all(not isinstance(field, Tensor) or field.device == device for field in self):
            return self
        scalars = [read(x.to(device)) if isinstance(x, Tensor) else x for x in self[:_SCALARS]]
        return State._make([*scalars, None if self.previous is None else self.previous.to(device)])

    def unless(self, condition: bool | Tensor, other: "State") -> "State":
        """This state, or `other` where `condition` holds."""
        if not isinstance(condition, Tensor):
            return other if condition else self
        scalars = [where(condition, *pair) for pair in zip(other[:_SCALARS], self[:_SCALARS], strict=True)]
        previous = self.previous
        if previous is not None:
            comparable = other.previous is not None and previous.shape == other.previous.shape
            previous = where(condition, other.previous if comparable else torch.nan, previous)
        return State._make([*scalars, previous])

    def pack(self) -> Tensor:
        """One flat float64 tensor, which every checkpoint format can hold."""
        on_host = self.to(torch.device("cpu"))
        header = torch.tensor([_FORMAT_VERSION, *on_host[:_SCALARS]], dtype=torch.float64)
        return header if on_host.previous is None else torch.cat([header, on_host.previous])

    @classmethod
    def unpack(cls, packed: Tensor) -> "State":
        if not isinstance(packed, Tensor) or packed.ndim != 1 or len(packed) <= _SCALARS:
            raise ValueError("the stored damping state is not one that newton-losses wrote")
        version, *scalars = packed[: _SCALARS + 1].tolist()
        if version != _FORMAT_VERSION:
            raise ValueError(f"the stored damping state has format {version:g}; upgrade newton-losses")
        previous = packed[_SCALARS + 1 :].to(torch.float64, copy=True)
        return cls._make([*scalars, previous if len(previous) else None])

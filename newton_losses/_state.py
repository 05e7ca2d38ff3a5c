"""What automatic damping remembers between steps, and its stored form."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._curvature import CURVATURES, Rule
from ._guard import WINDOW, Guard

_FORMAT_VERSION = 2
_FORMAT_1_HEADER = 8
_HEADER = 2 + 2 * WINDOW


class State(NamedTuple):
    """Never changed in place, so an old state is a snapshot."""

    guard: Guard
    rule: Rule

    def pack(self, curvature: str) -> Tensor:
        """One flat float64 tensor, which every checkpoint format can hold."""
        header = torch.tensor([_FORMAT_VERSION, _code(curvature)], dtype=torch.float64, device="cpu")
        return torch.cat([header, self.guard.pack(), self.rule.pack()])

    @classmethod
    def unpack(cls, packed: Tensor, curvature: str) -> "State":
        """A state that another curvature stored gives its guard alone."""
        if not isinstance(packed, Tensor) or packed.ndim != 1 or len(packed) < _FORMAT_1_HEADER:
            raise ValueError("the stored damping state is not one that newton-losses wrote")
        packed, rule = packed.to("cpu", torch.float64, copy=True), CURVATURES[curvature].automatic()
        version = packed[0].item()
        if version == 1:  # its guard had no window, so this one starts afresh
            steps, mean_square = packed[1:3].tolist()
            return cls(Guard(), rule.from_format_1(steps, mean_square))
        if version != _FORMAT_VERSION:
            raise ValueError(f"the stored damping state has format {version:g}; upgrade newton-losses")
        try:
            guard = Guard.unpack(packed[2:_HEADER])
            return cls(guard, rule.unpack(packed[_HEADER:]) if packed[1] == _code(curvature) else rule)
        except (RuntimeError, ValueError) as error:
            raise ValueError("the stored damping state is damaged: it has the wrong length") from error


def _code(curvature: str) -> int:
    return list(CURVATURES).index(curvature)

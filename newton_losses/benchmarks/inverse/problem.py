"""What an inverse problem gives the task."""

from typing import Protocol

from torch import Tensor


class InverseProblem(Protocol):
    """Instances of A u = b, where the network must find u.

    Attributes:
        shape: Of one solution: (points,) or (rows, columns).
        source: Where the instances come from.
    """

    shape: tuple[int, ...]
    source: str

    def instances(self, split: str) -> tuple[Tensor, ...]:
        """The network's inputs (count, features), then the arguments of `residual`."""

    def residual(self, prediction: Tensor, *arguments: Tensor) -> Tensor:
        """A u − b."""

    def solutions(self, split: str) -> Tensor: ...

"""A record of the last step, for logging."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._scalars import TINY, Scalar


class StepInfo:
    """What the last backward pass did. Each figure is computed when it is read, without communication."""

    def __init__(
        self, gradients: Tensor, directions: Tensor, damping: Scalar, eigenvalues: Callable[[], Tensor]
    ) -> None:
        self._gradients, self._directions = gradients, directions
        self._damping, self._eigenvalues = damping, eigenvalues

    @property
    def damping(self) -> float:
        """λ as given. Under automatic damping, the λ of `"sample_fisher"` and `"hessian"`, or else 0."""
        return float(self._damping)

    @property
    def eigenvalue_range(self) -> tuple[float, float]:
        """The least and greatest eigenvalues of C, with their signs. Estimates when C is never formed."""
        values = self._eigenvalues()
        return (values.min().item(), values.max().item()) if values.numel() else (0.0, 0.0)

    @property
    def angle(self) -> float:
        """Degrees between this process's gradient and its direction. Below 90 is downhill."""
        g, d = (x.double() / (x.double().norm() + TINY) for x in (self._gradients, self._directions))
        return torch.rad2deg(2 * torch.atan2((g - d).norm(), (g + d).norm())).item()

    def as_dict(self) -> dict[str, float]:
        """All the figures, by name, as loggers take them."""
        least, greatest = self.eigenvalue_range
        return {
            "damping": self.damping,
            "min_eigenvalue": least,
            "max_eigenvalue": greatest,
            "angle": self.angle,
        }

    def __repr__(self) -> str:
        return f"StepInfo({', '.join(f'{name}={value:.4g}' for name, value in self.as_dict().items())})"

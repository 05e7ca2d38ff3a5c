"""What the wrapper and the layer have in common as modules."""

from torch import Tensor, nn

from ._core.arguments import check_count
from ._state import State
from ._step_info import StepInfo
from ._stepper import Stepper


class NewtonModule(nn.Module):
    """Keeps the damping state in the state dict, but out of reach of `.half()`."""

    def __init__(self, stepper: Stepper, reduction: str, batch_dims: int | None) -> None:
        super().__init__()
        if batch_dims is not None:
            check_count("batch_dims", batch_dims, 0)
        self._stepper = stepper
        self.reduction, self._batch_dims = reduction, batch_dims

    @property
    def last_step(self) -> StepInfo | None:
        """What the last backward pass did. None before the first, and after a non-finite batch."""
        return self._stepper.last_step

    def get_extra_state(self) -> Tensor:
        return self._stepper.state.pack(self._stepper.curvature)

    def set_extra_state(self, state: Tensor) -> None:
        self._stepper.state = State.unpack(state, self._stepper.curvature)

    def extra_repr(self) -> str:
        damping = "auto" if self._stepper.damping is None else self._stepper.damping
        return f"curvature={self._stepper.curvature!r}, damping={damping!r}, reduction={self.reduction!r}"

    def _batch_axes(self, y: Tensor, output_dims: int | None = None) -> int:
        """How many leading axes of `y` are the batch."""
        if not isinstance(y, Tensor) or not y.is_floating_point():
            found = y.dtype if isinstance(y, Tensor) else type(y).__name__
            raise TypeError(f"y, the network's output, must be one floating-point tensor; got {found}")
        if self._batch_dims is None:
            return min(1, y.ndim) if output_dims is None else max(0, y.ndim - output_dims)
        if self._batch_dims > y.ndim:
            raise ValueError(f"batch_dims is {self._batch_dims}, but y has shape {tuple(y.shape)}")
        return self._batch_dims

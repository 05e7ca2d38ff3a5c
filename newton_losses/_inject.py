"""The Fisher step as a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call
from ._core.arguments import check_choice
from ._module import NewtonModule
from ._redirect import redirect
from ._stepper import Stepper


class InjectFisher(NewtonModule):
    """A copy in the forward pass, and the Fisher step of `NewtonLoss` in the backward pass.

    From a mean loss it receives G = g/N and passes on G (N·GᵀG + λI)⁻¹. Put it after the network's output
    when the loss is out of your reach.

    With automatic damping it only guards against spikes. It cannot see the loss, so it cannot tell a spike
    from a rare event or from a confident model's mistake, and it passes all three unless an entry of G is
    too large for float16. `NewtonLoss` can tell them apart.

    Args:
        damping: The paper's λ, or "auto".
        reduction: How the loss downstream reduces over the batch: "mean" or "sum".
        batch_dims: How many leading axes are the batch.
        grad_scale: What the loss is multiplied by before `backward`: a number, or a callable such as
            `scaler.get_scale`. A numeric λ needs it; automatic damping does not.
        process_group: Share curvature and state over this `torch.distributed` group.

    Examples:
        >>> y = torch.tensor([[3.0]], requires_grad=True)
        >>> (InjectFisher(damping=1.0)(y) ** 2 / 2).mean().backward()
        >>> y.grad  # 3 / (3² + 1)
        tensor([[0.3000]])
    """

    def __init__(
        self,
        damping: float | str = "auto",
        *,
        reduction: str = "mean",
        batch_dims: int = 1,
        grad_scale: float | Callable[[], float] = 1.0,
        process_group: Any = None,
    ) -> None:
        check_choice("reduction", reduction, ("mean", "sum"))
        stepper = Stepper("fisher", damping, grad_scale=grad_scale, process_group=process_group)
        super().__init__(stepper, reduction, batch_dims)

    def forward(self, y: Tensor) -> Tensor:
        batch_axes = self._batch_axes(y)
        if not (torch.is_grad_enabled() and y.requires_grad):
            return y.clone()
        call = Call(y.shape, batch_axes, self.reduction, self.training)
        return redirect(y, self._stepper, call, sees_loss=False)[0]

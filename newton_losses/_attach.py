"""The autograd node for a loss that was evaluated apart from `y`, and is differentiated on demand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call, Gradients, refuse_second_derivative
from ._core.precision import to_float64
from ._core.torch_private import backward_keeps_graph, eager_apply, is_eager
from ._scalars import Scalar, is_finite, read
from ._stepper import Stepper

# The gradients of the loss. Its argument weights the loss's elements, or is the factor on a reduced loss.
Derivatives = Callable[[Scalar], Gradients]


def attach(y: Tensor, value: Tensor, stepper: Stepper, call: Call, derive: Derivatives) -> Tensor:
    """Join a loss evaluated on a detached copy of `y` to `y` itself, through the direction.

    The node runs before the loss's own graph, so that is still whole for the Hessian.
    """
    return (_apply_eagerly if is_eager(y) else _Attach.apply)(y, value, stepper, call, derive)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, value: Tensor, stepper: Stepper, call: Call, derive: Derivatives
    ) -> Tensor:
        ctx.inputs = stepper, call, derive, value.detach(), y.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        if ctx.inputs is None:
            raise RuntimeError("backward through a NewtonLoss a second time needs retain_graph=True")
        stepper, call, derive, call.loss, dtype = ctx.inputs
        if not backward_keeps_graph():
            ctx.inputs = None  # a loss kept for logging must not keep its graph alive
        upstream: Scalar
        if incoming.ndim:
            upstream, relative = _split_weights(incoming, call.rows[0])
            gradients, call.loss = derive(relative), call.loss * relative
        else:
            upstream = read(incoming)
            gradients = derive(upstream)
        gradients = gradients.beside_float64()
        weight = upstream * (gradients.unit / call.divisor)
        if isinstance(upstream, Tensor) and not incoming.ndim and dtype != torch.float16:
            # A factor that is not finite reaches y through the weight. A NaN loss keeps it from the state.
            call.loss = call.loss + 0 * upstream
        elif dtype == torch.float16 or is_finite(upstream) is not True:
            # Where the ordinary gradient would overflow, the scaler must hear of it and the state must not.
            overflow = ~(gradients.rows * weight).to(dtype).isfinite()
            gradients = gradients._replace(rows=gradients.rows.masked_fill(overflow, torch.nan))
        result = call.as_outputs(stepper.step(call, gradients, weight, dtype), incoming.device)
        return result, incoming if ctx.needs_input_grad[1] else None, None, None, None


_apply_eagerly = eager_apply(_Attach)


def _split_weights(incoming: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each sample's largest weight (N, 1), which scales its direction, and the weights relative to that."""
    if not incoming.numel():
        return to_float64(incoming.new_zeros(count, 1)), incoming
    weights = incoming.reshape(count, -1)
    largest = weights.gather(1, weights.abs().argmax(1, keepdim=True))
    return to_float64(largest), torch.where(largest == 0, 1.0, weights / largest).view(incoming.shape)

"""The two autograd nodes that replace a gradient by the Newton direction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call, Gradients
from ._core.operators import define_operator
from ._core.precision import has_float64, to_float64
from ._core.torch_private import backward_keeps_graph
from ._scalars import Scalar, is_finite, magnitude, read, where
from ._stepper import STEPPERS, Stepper

# The gradients of the loss. Its argument weights the loss's elements, or is the factor on a reduced loss.
Derivatives = Callable[[Scalar], Gradients]

IGNORES_Y = "the loss does not depend on y through autograd: it ignores y, detaches it, or leaves torch"


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a Newton direction cannot be differentiated (create_graph=True). Differentiate the wrapped "
            "loss, or the squared distance to NewtonLoss.target()."
        )


class Redirect(torch.autograd.Function):
    """Copies `y`, and turns the ordinary gradient that comes back into the direction: no extra pass.

    The second output is zero, for `report_loss` to add to the loss. Its gradient is the factor that a loss
    weight or a GradScaler has multiplied into the first output's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        mask: Tensor | None,
        handle: int,
        batch_axes: int,
        reduction: str,
        training: bool,
        sees_loss: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.sees_loss = (handle, batch_axes, reduction, training), sees_loss
        ctx.save_for_backward(mask)
        dtype = torch.float64 if has_float64(y) else torch.float32
        if torch.compiler.is_compiling():
            return y.clone(), y.new_zeros(2, dtype=dtype)
        ctx.set_materialize_grads(False)
        ctx.stepper, ctx.call = STEPPERS[handle], Call(y.shape, batch_axes, reduction, training, mask)
        return y.clone(), y.new_zeros((), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = upstream if ctx.sees_loss else None
        if torch.compiler.is_compiling():
            if upstream is not None and not upstream.ndim:  # compiled autograd, after an eager forward pass
                upstream = torch.stack([upstream, upstream * ctx.call.loss])
            result = _opaque_redirect(gradient, upstream, *ctx.saved_tensors, *ctx.options)
        elif gradient is None:
            if ctx.sees_loss:
                raise ValueError(IGNORES_Y)
            result = None
        else:
            _refuse_second_derivative()
            result = _redirect(ctx.stepper, ctx.call, gradient, upstream)
        return result, None, None, None, None, None, None


def report_loss(value: Tensor, zeros: Tensor) -> Tensor:
    """`value`, joined to `Redirect` so that it learns the loss and the gradient u from above."""
    if not zeros.ndim:
        zeros.grad_fn.call.loss = value.detach()  # type: ignore[union-attr]
        return (value + zeros).to(value.dtype)
    # A compiled node keeps nothing but tensors. So it has two zeros, whose gradient is (u, u·value).
    seen = value.detach().to(zeros.dtype).nan_to_num(0.0, 0.0, 0.0)
    return value + (zeros * torch.stack([torch.ones_like(seen), seen])).sum().to(value.dtype)


def _redirect(stepper: Stepper, call: Call, gradient: Tensor, upstream: Tensor | None) -> Tensor:
    scale: Scalar
    if upstream is not None:
        scale = read(upstream)
    else:
        scale = stepper.grad_scale() if callable(stepper.grad_scale) else stepper.grad_scale
    gradients = Gradients(gradient.reshape(call.rows), call.divisor / _nonzero_size(scale))
    return (
        stepper.step(call, gradients.beside_float64(), None, gradient.dtype)
        .to(gradient.device)
        .reshape(gradient.shape)
    )


def _redirect_by_handle(
    gradient: Tensor,
    reported: Tensor | None,
    mask: Tensor | None,
    handle: int,
    batch_axes: int,
    reduction: str,
    training: bool,
) -> Tensor:
    upstream, loss = (None, None) if reported is None else (reported[0], reported[1] / reported[0])
    call = Call(gradient.shape, batch_axes, reduction, training, mask, loss)
    # An operator may not return its input, and compiled code reuses the memory that `last_step` would read.
    own = gradient.clone(memory_format=torch.contiguous_format)
    return _redirect(STEPPERS[handle], call, own, upstream).clone(memory_format=torch.contiguous_format)


_opaque_redirect = define_operator("redirect", _redirect_by_handle, batched=0)


class Attach(torch.autograd.Function):
    """Joins a loss evaluated on a detached copy of `y` to `y` itself, through the direction.

    It runs before the loss's own graph, so that is still whole for the Hessian.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, value: Tensor, stepper: Stepper, call: Call, derive: Derivatives
    ) -> Tensor:
        ctx.inputs = stepper, call, derive, value.detach(), y.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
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
            gradients = derive(_nonzero_size(upstream))
        gradients = gradients.beside_float64()
        weight = gradients.unit * upstream / call.divisor
        if dtype == torch.float16 or is_finite(upstream) is not True:
            # Where the ordinary gradient would overflow, the scaler must hear of it and the state must not.
            overflow = ~(gradients.rows * weight).to(dtype).isfinite()
            gradients = gradients._replace(rows=gradients.rows.masked_fill(overflow, torch.nan))
        result = stepper.step(call, gradients, weight, dtype).to(incoming.device)
        result = result if result.shape == call.shape else result.reshape(call.shape)
        return result, incoming if ctx.needs_input_grad[1] else None, None, None, None


def _nonzero_size(scale: Scalar) -> Scalar:
    return where(scale == 0, 1.0, magnitude(scale))


def _split_weights(incoming: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each sample's largest weight (N, 1), which scales its direction, and the weights relative to that."""
    if not incoming.numel():
        return to_float64(incoming.new_zeros(count, 1)), incoming
    weights = incoming.reshape(count, -1)
    largest = weights.gather(1, weights.abs().argmax(1, keepdim=True))
    return to_float64(largest), torch.where(largest == 0, 1.0, weights / largest).view(incoming.shape)

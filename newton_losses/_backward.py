"""The two autograd nodes that replace a gradient by the Newton direction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._protocol import HessianSum
from ._scalars import Scalar, is_finite, read, where
from ._stepper import STEPPERS, Call, Stepper

# Given the gradient from above: the rows gᵢ in float64, and the Hessian if it is wanted.
Derivatives = Callable[[Scalar], tuple[Tensor, HessianSum | None]]

IGNORES_Y = "the loss does not depend on y through autograd: it ignores y, detaches it, or leaves torch"


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a Newton direction cannot be differentiated (create_graph=True). Differentiate the wrapped "
            "loss, or the squared distance to NewtonLoss.target()."
        )


class Redirect(torch.autograd.Function):
    """Copies `y`, and turns the ordinary gradient that comes back into the direction: no extra pass.

    The second output is zero, for `tapped` to add to the loss. It brings back the gradient from above, which
    a loss weight or a GradScaler has multiplied into the first output's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        mask: Tensor | None,
        handle: int,
        count: int,
        size: int,
        training: bool,
        tap: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.tap = (handle, count, size, training), tap
        ctx.save_for_backward(mask)
        if torch.compiler.is_compiling():
            return y.clone(), y.new_zeros(2, dtype=torch.float64)
        ctx.set_materialize_grads(False)
        ctx.stepper, ctx.call = STEPPERS[handle], Call((count, size), mask, training)
        return y.clone(), y.new_zeros((), dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, echo: Tensor | None) -> tuple[Tensor | None, ...]:
        echo = echo if ctx.tap else None
        if torch.compiler.is_compiling():
            if echo is not None and not echo.ndim:  # compiled autograd, after an eager forward pass
                echo = torch.stack([echo, echo * ctx.call.loss])
            result = _opaque_redirect(gradient, echo, *ctx.saved_tensors, *ctx.options)
        elif gradient is None:
            if ctx.tap:
                raise ValueError(IGNORES_Y)
            result = None
        else:
            _refuse_second_derivative()
            result = _redirect(ctx.stepper, ctx.call, gradient, echo)
        return result, None, None, None, None, None, None


def tapped(value: Tensor, zeros: Tensor) -> Tensor:
    """`value`, joined to `Redirect` so that it learns the loss and the gradient u from above."""
    if not zeros.ndim:
        zeros.grad_fn.call.loss = value.detach()  # type: ignore[union-attr]
        return (value + zeros).to(value.dtype)
    # A compiled node keeps nothing but tensors. So it has two zeros, whose gradient is (u, u·value).
    seen = value.detach().double().nan_to_num(0.0, 0.0, 0.0)
    return value + (zeros * torch.stack([torch.ones_like(seen), seen])).sum().to(value.dtype)


def _redirect(stepper: Stepper, call: Call, gradient: Tensor, echo: Tensor | None) -> Tensor:
    scale: Scalar
    if echo is not None:
        scale = read(echo)
    else:
        scale = stepper.grad_scale() if callable(stepper.grad_scale) else stepper.grad_scale
    count = call.shape[0] if stepper.reduction == "mean" else 1
    rows = (
        gradient.reshape(call.shape).to(torch.float64, copy=True).mul_(count / where(scale == 0, 1.0, scale))
    )
    return stepper.step(call, rows, None, scale, gradient.dtype).reshape(gradient.shape)


@torch.library.custom_op("newton_losses::redirect", mutates_args=())
def _opaque_redirect(
    gradient: Tensor,
    echo: Tensor | None,
    mask: Tensor | None,
    handle: int,
    count: int,
    size: int,
    training: bool,
) -> Tensor:
    upstream, loss = (None, None) if echo is None else (echo[0], echo[1] / echo[0])
    call = Call((count, size), mask, training, loss)
    return _redirect(STEPPERS[handle], call, gradient, upstream).contiguous()


@_opaque_redirect.register_fake
def _(gradient: Tensor, *options: Any) -> Tensor:
    return gradient.new_empty(gradient.shape)


class Attach(torch.autograd.Function):
    """Joins a loss evaluated on a detached copy of `y` to `y` itself, through the direction.

    It runs before the loss's own graph, so that is still whole for the Hessian.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, value: Tensor, stepper: Stepper, call: Call, derive: Derivatives
    ) -> Tensor:
        call.loss = value.detach()
        ctx.inputs = stepper, call, derive, y.shape, y.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        if ctx.inputs is None:
            raise RuntimeError("backward through a NewtonLoss a second time needs retain_graph=True")
        stepper, call, derive, shape, dtype = ctx.inputs
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inputs = None  # a loss kept for logging must not keep its graph alive
        if incoming.ndim:
            upstream: Scalar = _per_sample(incoming, call.shape[0])
            rows, hessian = derive(1.0)
        else:
            upstream = read(incoming if incoming.is_cpu else incoming.double())
            rows, hessian = derive(upstream)
        if dtype == torch.float16 or is_finite(upstream) is not True:
            # Where the ordinary gradient would overflow, the scaler must hear of it and the state must not.
            count = call.shape[0] if stepper.reduction == "mean" else 1
            ordinary = (rows * upstream / count).to(dtype)
            rows = torch.where(ordinary.isfinite(), rows, torch.nan)
        result = stepper.step(call, rows, hessian, upstream, dtype).reshape(shape)
        return result, incoming if ctx.needs_input_grad[1] else None, None, None, None


def _per_sample(incoming: Tensor, count: int) -> Tensor:
    weights = incoming.reshape(count, incoming.numel() // max(count, 1)).double()
    if weights.shape[1] > 1 and ((weights - weights[:, :1]).abs() > 0).any():
        raise ValueError(
            'with reduction="none", all elements of a sample must get the same weight from above, since they '
            "share one Newton step. Apply weights per element inside the loss."
        )
    return weights[:, :1] if count else weights.reshape(0, 1)

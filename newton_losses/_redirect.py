"""The autograd node that turns a loss's ordinary gradient into the Newton direction, with no extra pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import IGNORES_Y, Call, Gradients, own_copy, refuse_second_derivative
from ._core.operators import define_operator
from ._core.precision import has_float64, to_float64
from ._core.torch_private import eager_apply, is_eager
from ._scalars import Scalar, nonzero_size, read
from ._stepper import STEPPERS, Stepper


def redirect(y: Tensor, stepper: Stepper, call: Call, *, sees_loss: bool) -> tuple[Tensor, Any]:
    """A copy of `y`, whose gradient becomes the direction on its way back.

    If it `sees_loss`, the second result is zero, for `report_loss` to add to the loss. Its gradient is the
    factor that a loss weight or a GradScaler has multiplied into the copy's.
    """
    if is_eager(y):
        return _apply_eagerly(y, stepper, call, sees_loss)
    if torch.compiler.is_compiling():
        return _CompiledRedirect.apply(y, call.mask, sees_loss, _options(stepper, call))
    return _Redirect.apply(y, stepper, call, sees_loss)


def report_loss(value: Tensor, zeros: Tensor, call: Call) -> Tensor:
    """`value`, joined to the node so that it learns the loss and the gradient u from above."""
    if not zeros.ndim:
        call.loss, joined = value.detach(), value + zeros
        return joined if joined.dtype == value.dtype else joined.to(value.dtype)
    # A compiled node keeps nothing but tensors. So it has two zeros, whose gradient is (u, u·value).
    seen = value.detach().to(zeros.dtype).nan_to_num(0.0, 0.0, 0.0)
    return value + (zeros * torch.stack([torch.ones_like(seen), seen])).sum().to(value.dtype)


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, stepper: Stepper, call: Call, sees_loss: bool
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)
        ctx.inputs = stepper, call, sees_loss
        dtype = torch.float64 if y.dtype == torch.float64 else torch.float32  # the loss's, as a rule
        return own_copy(y), y.new_zeros((), dtype=dtype) if sees_loss else None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        stepper, call, sees_loss = ctx.inputs
        result = None
        if torch.compiler.is_compiling():  # compiled autograd, after an eager forward pass
            factor = None if upstream is None else to_float64(upstream)
            reported = None if factor is None else torch.stack([factor, factor * call.loss])
            result = _opaque_direction(gradient, reported, call.mask, *_options(stepper, call))
        elif gradient is not None:
            refuse_second_derivative()
            result = _direction(stepper, call, gradient, upstream)
        elif sees_loss:
            raise ValueError(IGNORES_Y)
        return result, None, None, None


_apply_eagerly: Callable[..., Any] = eager_apply(_Redirect)


class _CompiledRedirect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, mask: Tensor | None, sees_loss: bool, options: tuple[int, int, str, bool]
    ) -> tuple[Tensor, Tensor]:
        ctx.sees_loss, ctx.options = sees_loss, options
        ctx.save_for_backward(mask)
        return y.clone(), y.new_zeros(2, dtype=torch.float64 if has_float64(y) else torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, reported: Tensor) -> tuple[Tensor | None, ...]:
        arguments = reported if ctx.sees_loss else None, *ctx.saved_tensors, *ctx.options
        return _opaque_direction(gradient, *arguments), None, None, None


def _direction(stepper: Stepper, call: Call, gradient: Tensor, upstream: Tensor | None) -> Tensor:
    scale: Scalar
    if upstream is not None:
        scale = read(upstream)
    else:
        scale = stepper.grad_scale() if callable(stepper.grad_scale) else stepper.grad_scale
    # `last_step` keeps the rows, and autograd would copy a gradient that something else holds.
    gradients = Gradients(call.as_rows(gradient.detach()), call.divisor / nonzero_size(scale))
    result = stepper.step(call, gradients.beside_float64(), None, gradient.dtype)
    return gradient if result is gradients.rows else call.as_outputs(result, gradient.device)


def _options(stepper: Stepper, call: Call) -> tuple[int, int, str, bool]:
    return stepper.handle, len(call.batch_shape), call.reduction, call.training


def _direction_by_handle(
    gradient: Tensor,
    reported: Tensor | None,
    mask: Tensor | None,
    handle: int,
    batch_axes: int,
    reduction: str,
    training: bool,
) -> Tensor:
    call = Call(gradient.shape, batch_axes, reduction, training, mask)
    upstream, call.loss = (None, None) if reported is None else (reported[0], reported[1] / reported[0])
    # An operator may not return its input, and compiled code reuses the memory that `last_step` would read.
    own = gradient.clone(memory_format=torch.contiguous_format)
    return _direction(STEPPERS[handle], call, own, upstream).clone(memory_format=torch.contiguous_format)


_opaque_direction = define_operator("redirect", _direction_by_handle, batched=0)

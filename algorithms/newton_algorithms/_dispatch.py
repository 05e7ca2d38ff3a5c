"""Runs a fused kernel or a known gradient where that is safe, and the definition in torch elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

# A kernel's result, and the function from its cotangent to the input's gradient.
Linearised = tuple[Tensor, Callable[[Tensor], Tensor]]


def is_eager(x: Tensor) -> bool:
    """Whether nothing but ordinary autograd traces or transforms this call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or _functorch.is_legacy_batchedtensor(x)
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_concrete(x: Tensor) -> bool:
    """Whether `x` holds numbers that can be read now."""
    plain = type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta
    return is_eager(x) and plain and not torch._C._len_torch_dispatch_stack()


def is_fusable(x: Tensor) -> bool:
    return x.is_cpu and is_concrete(x)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Any, definition: Any) -> Tensor:
        result, ctx.pull_back = kernel(x)
        ctx.definition = definition
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        differentiable = torch.is_grad_enabled()
        if not differentiable and is_eager(cotangent):
            return ctx.pull_back(cotangent), None, None
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(ctx.definition(x), x, cotangent, create_graph=differentiable)
        if differentiable:  # where the definition is piecewise linear, the derivative is zero, not unknown
            gradient = gradient + x.nan_to_num() * 0
        return gradient, None, None


def fused(
    x: Tensor, kernel: Callable[[Tensor], Linearised], definition: Callable[[Tensor], Tensor]
) -> Tensor:
    """`kernel(x)`, with higher derivatives from `definition`, which also serves tracers and transforms.

    The kernel's result joins the graph, so it must not be a tensor that `definition` reads.
    """
    if not is_eager(x):
        return definition(x)
    if x.requires_grad and torch.is_grad_enabled():
        return _Fused.apply(x, kernel, definition)
    return kernel(x)[0]


def with_own_gradient(x: Tensor, function: Callable[[Tensor], Linearised]) -> Tensor:
    """The result of a function in torch that brings a cheaper first derivative than autograd's."""
    return fused(x, function, lambda x: function(x)[0])

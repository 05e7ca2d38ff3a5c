"""The two ways to give autograd a derivative: `Function` in general, and `fused` for a quick first one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .torch_private import eager_apply, is_eager

# A result, and the function from its cotangent to the input's gradient.
Linearised = tuple[Tensor, Callable[[Tensor], Tensor]]


class Function(torch.autograd.Function):
    """An autograd function that every transform can follow. A subclass writes `forward` and `backward`.

    `ctx.saved_tensors` holds the arguments named in `saves`, and then the outputs if it ends in "output".
    A last argument that is not a tensor is kept as `ctx.options`.
    """

    generate_vmap_rule = True
    saves: tuple[str, ...] = ()
    materialize_grads = True

    def __init_subclass__(cls) -> None:
        # `apply` asks for this on every call, which takes as long as a small matrix's decomposition.
        signature = cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
        places = [list(signature.parameters).index(name) for name in cls.saves if name != "output"]
        saves_output, materialize_grads = "output" in cls.saves, cls.materialize_grads
        has_jvp = cls.jvp is not Function.jvp

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            tensors = [inputs[place] for place in places]
            if saves_output:
                tensors += output if isinstance(output, tuple) else [output]
            ctx.save_for_backward(*tensors)
            ctx.options = None if isinstance(inputs[-1], Tensor) else inputs[-1]
            ctx.set_materialize_grads(materialize_grads)
            if has_jvp:
                ctx.save_for_forward(*tensors)

        cls.setup_context = staticmethod(setup_context)  # type: ignore[method-assign]


class _Fused(torch.autograd.Function):
    """Only eager calls come here. Without a `setup_context`, they take a fraction of the time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, found: Linearised, definition: Any) -> Tensor:
        result, ctx.pull_back = found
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
            result = ctx.definition(x)
            if not result.requires_grad:  # as the rank of a lone item does not
                result = result + (x.nan_to_num() * 0).sum()
            (gradient,) = torch.autograd.grad(result, x, cotangent, create_graph=differentiable)
        if differentiable:  # where the definition is piecewise linear, the derivative is zero, not unknown
            gradient = gradient + x.nan_to_num() * 0
        return gradient, None, None


_apply_fused = eager_apply(_Fused)


def fused(x: Tensor, found: Linearised, definition: Callable[[Tensor], Tensor]) -> Tensor:
    """What a kernel `found` for `x`. Higher derivatives, tracers and transforms use `definition`.

    The kernel's result joins the graph, so it must not be a tensor that `definition` reads.
    """
    if not is_eager(x):
        return definition(x)
    return _apply_fused(x, found, definition) if x.requires_grad and torch.is_grad_enabled() else found[0]


def with_own_gradient(x: Tensor, function: Callable[[Tensor], Linearised]) -> Tensor:
    """The result of a function in torch that brings a cheaper first derivative than autograd's."""
    if not is_eager(x):
        return function(x)[0]
    with torch.no_grad():
        found = function(x)
    return fused(x, found, lambda x: function(x)[0])

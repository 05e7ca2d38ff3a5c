"""Gives torch the derivatives of the relaxed path Y, each order from the next one's operator call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from newton_losses._core.autograd import Function, fused
from newton_losses._core.torch_private import is_concrete

from .._vjp import vjp
from . import definition
from .dispatch import backend_for, evaluate, plan, relaxed_operator


@dataclass(frozen=True)
class Settings:
    """The operator's arguments after the three tensors, boxed so that `torch.func` leaves them alone."""

    operands: tuple[Any, ...]


def differentiable_path(costs: Tensor, settings: Settings) -> Tensor:
    def by_operator(costs: Tensor) -> Tensor:
        return (_Path if torch.compiler.is_compiling() else _ForwardModePath).apply(costs, settings)

    if not (is_concrete(costs) and costs.is_cpu and costs.numel()):
        return by_operator(costs)
    fixed = costs.detach()
    run = partial(evaluate, backend_for(fixed), plan(fixed, *settings.operands), fixed)
    path = run(None, None)[0].detach()  # autograd lets no one change a view that a function returned
    return fused(costs, (path, lambda cotangent: run(cotangent, None)[1]), by_operator)


class _Path(Function):
    """c ↦ Y."""

    saves = ("costs",)

    @staticmethod
    def forward(costs: Tensor, settings: Settings) -> Tensor:
        return relaxed_operator(costs, None, None, *settings.operands)[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        gradient: Any = _Gradient.forward if torch.compiler.is_compiling() else _Gradient.apply
        return gradient(*ctx.saved_tensors, cotangent, ctx.options), None


class _ForwardModePath(_Path):
    """Apart from `_Path`, because the compiler refuses a function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        (costs,) = ctx.saved_tensors
        return _Slopes.apply(costs, torch.zeros_like(costs), tangent, ctx.options)[0]


class _Gradient(Function):
    """(c, g) ↦ Jᵀg."""

    saves = ("costs", "cotangent")

    @staticmethod
    def forward(costs: Tensor, cotangent: Tensor, settings: Settings) -> Tensor:
        return relaxed_operator(costs, cotangent, None, *settings.operands)[1]

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor, None]:
        path_slope, curvature = _Slopes.apply(*ctx.saved_tensors, tangent, ctx.options)
        return curvature, path_slope, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, cotangent_slope: Tensor, _: None) -> Tensor:
        costs, cotangent = ctx.saved_tensors
        curvature = _Slopes.apply(costs, cotangent, tangent, ctx.options)[1]
        return curvature + _Gradient.apply(costs, cotangent_slope, ctx.options)


class _Slopes(Function):
    """(c, g, v) ↦ Jv and ∇²⟨g, Y⟩ v. Higher derivatives come from the definition."""

    saves = ("costs", "cotangent", "tangent")
    materialize_grads = False

    @staticmethod
    def forward(
        costs: Tensor, cotangent: Tensor, tangent: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        return relaxed_operator(costs, cotangent, tangent, *settings.operands)

    @staticmethod
    def backward(ctx: Any, d_slope: Tensor | None, d_curvature: Tensor | None) -> tuple[Tensor | None, ...]:
        costs, _, tangent = ctx.saved_tensors
        if d_slope is None:
            d_slope = torch.zeros_like(costs)
        if d_curvature is None:  # reverse mode over forward mode, which is still of second order
            curvature = _Slopes.apply(costs, d_slope, tangent, ctx.options)[1]
            return curvature, None, _Gradient.apply(costs, d_slope, ctx.options), None
        slopes = partial(evaluate, definition.derivatives, plan(costs, *ctx.options.operands))
        return *vjp(slopes, ctx.saved_tensors, (d_slope, d_curvature))[1], None

"""Joins the result of a normalisation layer's kernel to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.precision import without_autocast
from .._core.torch_private import eager_apply, is_concrete


class _Fused(torch.autograd.Function):
    """As `fused` does, it leaves higher derivatives and transforms to the definition."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, found: Any, definition: Callable[..., Tensor]
    ) -> Tensor:
        result, ctx.pull_back = found
        ctx.definition = definition
        ctx.save_for_backward(x, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        inputs, differentiable = ctx.saved_tensors, torch.is_grad_enabled()
        if not differentiable and is_concrete(cotangent):
            return *ctx.pull_back(inputs[0], cotangent), None, None
        with torch.enable_grad(), without_autocast(cotangent):
            # Fresh aliases, so that an input which descends from another gets only its own gradient.
            inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            gradients = torch.autograd.grad(
                ctx.definition(*inputs), inputs, cotangent, create_graph=differentiable
            )
        return *gradients, None, None


join = eager_apply(_Fused)

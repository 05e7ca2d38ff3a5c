"""Registers a function with torch, so that `compile`, `vmap` and fake tensors treat it as one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def define_operator(
    name: str, function: Callable[..., Any], fake: Callable[..., Any] = empty_like_first, *, batched: int
) -> Callable[..., Any]:
    """Define an operator from an annotated function, whose empty outputs `fake` makes.

    Its first `batched` arguments are tensors with leading batch axes, or None. With none, `vmap` loops.
    Each of our operators reads numbers on the host or advances Python state, which the replay of a CUDA
    graph would skip. Its tag makes the compiler leave it out of such graphs.
    `torch.library.custom_op` would do, but its first call spends a second importing the compiler.
    """
    qualified = f"newton_losses::{name}"
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(qualified, schema, tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, fake)
    operator = getattr(torch.ops.newton_losses, name).default

    def map_over_batch(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        leading = [
            x if x is None else x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(args[:batched], axes, strict=False)
        ]
        return operator(*leading, *args[batched:]), 0

    if batched:
        torch.library.register_vmap(qualified, map_over_batch)
    return operator

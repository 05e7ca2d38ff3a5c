"""Registers a solver with torch, so that `compile`, `vmap` and fake tensors treat it as one step."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, batched: int
) -> Callable[..., Any]:
    """Define an operator whose first `batched` arguments are optional tensors with leading batch axes.

    `torch.library.custom_op` would do, but its first call spends a second importing the compiler.
    """
    qualified = f"newton_algorithms::{name}"
    torch.library.define(qualified, schema)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    operator = getattr(torch.ops.newton_algorithms, name).default

    def map_over_batch(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        leading = [
            x if x is None else x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(args[:batched], axes, strict=False)
        ]
        return operator(*leading, *args[batched:]), 0

    torch.library.register_vmap(qualified, map_over_batch)
    return operator

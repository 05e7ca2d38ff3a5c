"""Makes functions of matrices usable under `vmap`, `torch.compile` and on meta tensors."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """An autograd function that `vmap` can batch by itself."""

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        # `apply` asks for this on every call, which takes as long as a small matrix's decomposition.
        cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]


def operator(*, shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that branches on values as a torch operator, whose empty outputs `shapes` makes.

    `torch.library.custom_op` does the same, but its first call spends a second importing the compiler.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = f"newton_losses::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, shapes)
        registered = getattr(torch.ops.newton_losses, function.__name__).default

        def over_batch(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
            def batch_first(x: Tensor, dim: int | None) -> Tensor:
                return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

            pairs = zip(args, dims, strict=True)
            return registered(*(batch_first(x, dim) if isinstance(x, Tensor) else x for x, dim in pairs)), 0

        torch.library.register_vmap(name, over_batch)
        return registered

    return register

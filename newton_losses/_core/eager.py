"""Calls an autograd function without the machinery for transforms, which outlasts a small problem."""

from typing import Any

import torch
from torch import Tensor

from .autograd import Function
from .torch_private import eager_apply, is_eager


def apply(function: type[Function], *args: Any) -> Any:
    """`function.apply(*args)`, whose first argument is a tensor."""
    if not is_eager(args[0]):
        return function.apply(*args)
    if torch.is_grad_enabled():
        for x in args:
            if isinstance(x, Tensor) and x.requires_grad:
                return eager_apply(function)(*args)
    return function.forward(*args)

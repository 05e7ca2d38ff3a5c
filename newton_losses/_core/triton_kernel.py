"""The one way to declare a Triton kernel."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one compiled form for all sizes and addresses, so that one check covers them."""
    parameters = inspect.signature(function).parameters.values()
    variables = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=variables)

"""Which back end serves which device. Each is a package with a table `KERNELS`, imported on first use."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

BACKENDS = {
    ("sorting", "cpu"): ".sorting._numba",
    ("sorting", "cuda"): ".sorting._triton",  # torch calls ROCm's devices "cuda" too
    ("paths", "cpu"): ".paths._numba",
    ("smoothing", "cpu"): ".smoothing._numba",
}


@functools.cache
def kernels(area: str, device_type: str) -> dict[Any, Callable[..., Any]]:
    """Empty where the definitions in torch serve the device."""
    backend = BACKENDS.get((area, device_type))
    return {} if backend is None else import_module(backend, __package__).KERNELS

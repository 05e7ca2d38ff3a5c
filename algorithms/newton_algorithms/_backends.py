"""Which back end serves which device. Each is a package with a table `KERNELS`, imported on first use."""

import functools
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any

from torch import Tensor

from newton_losses._core.torch_private import is_concrete

BACKENDS = {("sorting", "cpu"): ".sorting._numba", ("paths", "cpu"): ".paths._numba"}


@functools.cache
def kernels(area: str, device_type: str) -> dict[Hashable, Callable[..., Any]]:
    backend = BACKENDS.get((area, device_type))
    return {} if backend is None else import_module(backend, __package__).KERNELS


def find_kernel(area: str, key: Hashable, x: Tensor) -> Callable[..., Any] | None:
    """None where the definition in torch must serve `x`."""
    return kernels(area, x.device.type).get(key) if is_concrete(x) else None

"""The GPU back end, for sorting networks and Laplace sums. Without Triton it is empty."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .._methods import Laplace, Network
from .dispatch import operate, operate_laplace, ranking_loss, standardising_factor

KERNELS: dict[Any, Callable[..., Any]] = {}
if find_spec("triton") is not None:
    KERNELS |= {(Network, operation): operate for operation in ("matrix", "sort", "expectation", "log_top")}
    # A second copy of the loss's formula, which would take a hundred launches of its own.
    KERNELS |= {(Network, name): ranking_loss for name in ("ranking_loss", "weighted_ranking_loss")}
    KERNELS |= {(Laplace, "unpacked"): operate_laplace, "standardising_factor": standardising_factor}

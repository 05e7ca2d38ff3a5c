"""The ways to learn through a shortest-path solver."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from newton_algorithms import (
    FenchelYoungLoss,
    RouteLoss,
    SmoothedSquaredError,
    blackbox,
    imle,
    shortest_path,
    smoothed,
    soft_shortest_path,
)

Loss = Callable[[Tensor, Tensor], Tensor]

# The options that each method reads, with their defaults.
METHODS: dict[str, dict[str, Any]] = {
    "bellman_ford": {"loop": "for", "loss": "l2", "temperature": 0.1},
    "smoothed_loss": {"loss": "l2", "samples": 10, "sigma": 0.1},
    "smoothed_algorithm": {"loss": "l2", "samples": 10, "sigma": 0.1},
    "fenchel_young": {"samples": 10, "sigma": 0.1},
    "route": {"temperature": 0.02},
    "blackbox": {"loss": "l1"},
    "imle": {"loss": "l1", "samples": 1, "sigma": 0.1},
}
WITHOUT_HESSIAN = ("blackbox", "imle")

_STEP_PER_MAP = 20 / 70  # the published λ at the published batch, whose mean divides the gradient


def _l1(path: Tensor, label: Tensor) -> Tensor:
    """|path − label| for a 0/1 label, in the linear form that keeps its slope where the two agree."""
    return (label + (1 - 2 * label) * path).sum((-2, -1))


def _l2(path: Tensor, label: Tensor) -> Tensor:
    return (path - label).square().sum((-2, -1))


DISTANCES = {"l1": _l1, "l2": _l2}


def build_loss(method: str, options: dict[str, Any], *, batch: int, sweeps: int) -> Loss:
    """The mean over maps of the method's loss. `options` has the keys of `METHODS[method]`."""
    settings = {name: value for name, value in options.items() if name != "loss"}
    distance = DISTANCES[options.get("loss", "l1")]
    if method == "fenchel_young":
        return FenchelYoungLoss(shortest_path, **settings)
    if method == "route":
        return RouteLoss(dims=2, **settings)
    if method == "smoothed_algorithm" and distance is _l2:
        return SmoothedSquaredError(smoothed(shortest_path, dims=2, **settings))
    if method in ("smoothed_loss", "smoothed_algorithm"):
        # On hard paths L1 equals L2, and being linear it commutes with smoothing.
        return _Mean(smoothed(lambda costs, label: _l1(shortest_path(costs), label), dims=2, **settings))
    solver: Callable[[Tensor], Tensor]
    if method == "bellman_ford":
        solver = partial(soft_shortest_path, steps=sweeps, **settings)
    else:
        solver = (blackbox if method == "blackbox" else imle)(
            shortest_path, step=_STEP_PER_MAP * batch, **settings
        )
    return lambda costs, label: distance(solver(costs), label).mean()


class _Mean:
    """The mean of a smoothed loss, which still offers its own derivatives."""

    def __init__(self, loss: Any) -> None:
        self._loss, self.output_dims = loss, loss.output_dims

    def __call__(self, costs: Tensor, label: Tensor) -> Tensor:
        return self._loss(costs, label).mean()

    def derivatives(self, costs: Tensor, label: Tensor) -> Any:
        return self._loss.derivatives(costs, label)

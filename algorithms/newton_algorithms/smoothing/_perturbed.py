"""Lets one of our solvers, hidden in a user's function, see that its costs come from an estimator.

Noise can push a cost below zero, which an assignment solver welcomes and Dijkstra's algorithm cannot take. A
lambda declares nothing, so the estimator marks the tensor that it passes in. Whatever is computed from that
tensor inherits the mark, in any thread, and the solver that receives it answers on the mark's `Report`.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class NegativeCostError(ValueError):
    """Raised by a solver that would have read the cost as zero, had it known it to be perturbed."""


class Report:
    """What a solver said of an input of `shape`. It reads negative costs as zero only if `may_clamp`."""

    def __init__(self, shape: tuple[int, ...], may_clamp: bool) -> None:
        self.shape, self.may_clamp = shape, may_clamp
        self.dims: int | None = None
        self.nonnegative = self.minimises = False


class Perturbed(Tensor):
    report: Report

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        for source in _marked([*args, *(kwargs or {}).values()])[:1]:
            for x in _marked([result]):
                x.report = source.report
        return result


def _marked(values: Iterable[Any]) -> list[Perturbed]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, Perturbed)]


def mark(x: Tensor, report: Report) -> Tensor:
    marked = x.as_subclass(Perturbed)
    marked.report = report
    return marked


def unmark(x: Tensor) -> Tensor:
    if not isinstance(x, Perturbed):
        return x
    # The compiler cannot trace `as_subclass(Tensor)`. A result inside a dict is not marked again.
    return Perturbed.__torch_function__(lambda x: {"plain": x.view_as(x)}, (Perturbed,), (x,))["plain"]


def admit_costs(costs: Tensor, dims: int, *, nonnegative: bool, minimises: bool = False) -> Tensor:
    """Called by a solver whose problems span `dims` trailing axes; returns the costs that it should solve."""
    if not isinstance(costs, Perturbed):
        return costs
    report, costs = costs.report, unmark(costs)
    if tuple(costs.shape) == report.shape:
        report.dims = dims
    if not nonnegative:
        return costs
    report.nonnegative, report.minimises = True, minimises
    return costs.clamp(min=0) if report.may_clamp else costs

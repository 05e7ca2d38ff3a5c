"""Calls a solver on perturbed inputs, and hears from it how it read them.

Noise can push a cost below zero, which an assignment solver welcomes and Dijkstra's algorithm cannot take.
Only the solver knows which it is, and it may be hidden in a user's lambda. So during a perturbed call our
solvers raise such costs to zero where they would otherwise refuse them, and say which axes are the batch.
A solver in another thread cannot see that call. If it refuses a cost, it is asked again with the inputs
marked as `_Perturbed`, which every tensor computed from them inherits.

A solver with a `problem_dims` attribute takes any leading axes, and so gets all samples in one call.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_count, check_shape

Solver = Callable[..., Any]


class NegativeCostError(ValueError):
    """Raised by a solver that would have read the cost as zero, had it known it to be perturbed."""


class _Perturbed(Tensor):
    pass


class _Call(threading.local):
    def __init__(self) -> None:
        self.shape: tuple[int, ...] | None = None  # of the perturbed input; None outside such a call
        self.dims: int | None = None
        self.clamped = False


_call = _Call()


class Solved(NamedTuple):
    """A solver's outputs, the trailing axes of one problem if it told us, and whether it clamped at zero."""

    outputs: Tensor
    dims: int | None
    clamped: bool


def admit_costs(costs: Tensor, dims: int, *, nonnegative: bool) -> Tensor:
    """Called by a solver whose problems span `dims` trailing axes; returns the costs that it should solve."""
    if _call.shape is None:
        return costs.as_subclass(Tensor).clamp(min=0) if nonnegative and type(costs) is _Perturbed else costs
    if tuple(costs.shape) == _call.shape:
        _call.dims = dims
    if not nonnegative:
        return costs
    _call.clamped = True
    return costs.clamp(min=0)


def as_output(output: Any, like: Tensor) -> Tensor:
    """What a solver returned, in the dtype and on the device of `like`."""
    if isinstance(output, Tensor):
        return output.to(like)
    if isinstance(output, np.ndarray | np.generic | float | int | list):
        return torch.from_numpy(np.array(output, dtype=np.float64)).to(like)
    raise TypeError(
        f"a solver must return a tensor or an array; got {type(output).__name__}. For one that returns "
        "indices, such as scipy's linear_sum_assignment, use numpy_solver(solver, dims=2)."
    )


def solve_samples(
    solver: Solver, inputs: Tensor, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> Solved:
    """Solve each of `inputs[0]`, `inputs[1]`, ...: in one call if the solver takes any leading axes."""
    at_once = hasattr(solver.func if isinstance(solver, partial) else solver, "problem_dims")

    def solve(inputs: Tensor) -> Tensor:
        if at_once:
            return as_output(solver(inputs, *args, **kwargs or {}), inputs)
        return torch.stack([as_output(solver(x, *args, **kwargs or {}), inputs) for x in inputs])

    outer = _call.shape, _call.dims, _call.clamped
    _call.shape, _call.dims, _call.clamped = tuple(inputs.shape if at_once else inputs.shape[1:]), None, False
    try:
        return Solved(solve(inputs.clone()), _call.dims, _call.clamped)  # it may write into its input
    except NegativeCostError:
        return Solved(solve(inputs.clone().as_subclass(_Perturbed)).as_subclass(Tensor), _call.dims, True)
    finally:
        _call.shape, _call.dims, _call.clamped = outer


def check_solver(solver: Solver, dims: int | None = None) -> None:
    if not callable(solver):
        raise TypeError(f"the solver must be a function; got {type(solver).__name__}")
    if dims is not None:
        check_count("dims", dims, 0)


def check_solution(solution: Tensor, costs: Tensor) -> None:
    check_shape("a solution is shaped like its costs, so the solver's result", solution, costs.shape)


def problem_dims(y: Tensor, solved: Solved, stated: int | None) -> int:
    """How many trailing axes of `y` make one problem: as stated, as the solver said, or all but the first."""
    result = solved.outputs.shape[1:]
    dims = solved.dims if stated is None else stated
    if dims is None:
        return y.dim() - 1 if y.dim() > 1 and result[:1] == y.shape[:1] else y.dim()
    if dims > y.dim():
        raise ValueError(f"dims={dims}, but the input has shape {tuple(y.shape)}")
    batch = y.shape[: y.dim() - dims]
    if result[: len(batch)] != batch:
        raise ValueError(
            f"the function returned shape {tuple(result)} for a batch of shape {tuple(batch)}. "
            "Return a result per problem and reduce afterwards, or each problem's noise blurs all the others."
        )
    return dims


def declared_dims(solver: Solver) -> int | None:
    """The `problem_dims` of a solver that is called with costs alone, if it is known beforehand."""
    if not isinstance(solver, partial):
        return getattr(solver, "problem_dims", None)
    dims = declared_dims(solver.func)
    return None if dims is None else getattr(solver.keywords.get("graph"), "dims", dims)

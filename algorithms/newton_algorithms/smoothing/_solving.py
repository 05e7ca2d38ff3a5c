"""Calls a solver on samples of its input, and finds which axes are the batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_shape
from newton_losses._core.torch_private import is_concrete

from ._declaration import Instance, Solver, declaration_of
from ._perturbed import NegativeCostError, Report, mark, unmark


class Solved(NamedTuple):
    """A solver's outputs, and what is known of it.

    Attributes:
        dims: The trailing axes of one problem, as stated or as the solver said.
        nonnegative: Whether it read negative costs as zero.
        minimises: Whether the solver that did so is known to minimise.
    """

    outputs: Tensor
    dims: int | None
    nonnegative: bool
    minimises: bool


class BoundSolver:
    """A solver with one call's instance, for samples of costs that are shaped like these.

    Attributes:
        is_shared: Whether the solver is known to have other problems than the costs have rows.
    """

    def __init__(self, solver: Solver, costs: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._solver, self._args, self._kwargs = solver, args, kwargs
        self._declared = declared = declaration_of(solver, costs, args, kwargs)
        self.is_shared = declared is not None and declared.batch != tuple(costs.shape)[: -declared.dims]

    def unshared(self, costs: Tensor) -> Tensor:
        """The costs with a row for each problem."""
        if self._declared is None or not self.is_shared:
            return costs
        return costs.expand(*self._declared.batch, *costs.shape[-self._declared.dims :])

    def solve(
        self, inputs: Tensor, dims: int | None, *, may_clamp: bool = True, may_be_sparse: bool = False
    ) -> Solved:
        """Solve each of `inputs[0]`, `inputs[1]`, ...: in one call if the solver is declared.

        Args:
            may_clamp: Whether a solver that refuses negative costs gets them as zero.
            may_be_sparse: Whether the solutions of problems that share their costs may be a sparse tensor.
        """
        if self._declared is None:
            return _solve_each(self._solver, inputs, Instance(self._args, self._kwargs), dims, may_clamp)
        own_dims, _, nonnegative, minimises, solve = self._declared
        is_sparse = may_be_sparse and self.is_shared and is_concrete(inputs)
        outputs = solve(inputs.clamp_min(0) if nonnegative and may_clamp else inputs, is_sparse)
        return Solved(outputs, own_dims if dims is None else dims, nonnegative, minimises)


def _solve_each(
    solver: Solver, inputs: Tensor, instance: Instance, dims: int | None, may_clamp: bool
) -> Solved:
    report = Report(tuple(inputs.shape[1:]), may_clamp)

    def solve(x: Tensor, is_marked: bool) -> Tensor:
        x = x.clone()  # the solver may write into its input
        return _as_output(solver(mark(x, report) if is_marked else x, *instance.args, **instance.kwargs), x)

    def solve_refused(x: Tensor) -> Tensor:
        try:
            return solve(x, True)
        except NegativeCostError:  # a trip through NumPy loses the mark
            report.nonnegative = True
            return solve(x.clamp(min=0), False)

    # A mark slows every operation on the tensor, so a sample gets one only where it has a use.
    outputs, asks_dims = [], dims is None and inputs.dim() > 2
    for index, x in enumerate(inputs):
        if torch.compiler.is_compiling():  # compiled code cannot catch the refusal
            outputs.append(solve(x, True))
            continue
        try:
            outputs.append(solve(x, report.nonnegative or (asks_dims and not index)))
        except NegativeCostError:
            if not may_clamp:
                raise
            outputs.append(solve_refused(x))
    return Solved(
        torch.stack(outputs), report.dims if dims is None else dims, report.nonnegative, report.minimises
    )


def _as_output(output: Any, like: Tensor) -> Tensor:
    """What a solver returned, in the dtype and on the device of `like`."""
    if isinstance(output, Tensor):
        return unmark(output.to_dense() if output.is_sparse else output).to(like)
    if isinstance(output, np.ndarray | np.generic | float | int | list):
        return torch.from_numpy(np.array(output, dtype=np.float64)).to(like)
    raise TypeError(
        f"a solver must return a tensor or an array; got {type(output).__name__}. For one that returns "
        "indices, such as scipy's linear_sum_assignment, use numpy_solver(solver, dims=2)."
    )


def problem_dims(y: Tensor, solved: Solved) -> int:
    """How many trailing axes of `y` make one problem: as stated, as the solver said, or all but the first."""
    result, dims = solved.outputs.shape[1:], solved.dims
    if dims is None:
        return y.dim() - 1 if y.dim() > 1 and result[:1] == y.shape[:1] else y.dim()
    _check_dims(dims, y)
    batch = y.shape[: y.dim() - dims]
    if result[: len(batch)] != batch:
        raise ValueError(
            f"the function returned shape {tuple(result)} for a batch of shape {tuple(batch)}. "
            "Return a result per problem and reduce afterwards, or each problem's noise blurs all the others."
        )
    return dims


def solution_dims(costs: Tensor, solved: Solved) -> int:
    """`problem_dims` for solutions, which are shaped like their costs. Several may share the same costs."""
    shape, dims = solved.outputs.shape[1:], solved.dims
    if dims is None:
        dims = costs.dim() - 1 if 1 < costs.dim() == len(shape) else costs.dim()
    _check_dims(dims, costs)
    if shape == costs.shape:
        return dims
    pairs = enumerate(zip(costs.shape[::-1], shape[::-1], strict=False))
    if len(shape) < costs.dim() or any(own != size and (own != 1 or k < dims) for k, (own, size) in pairs):
        check_shape(
            "a solution is shaped like its costs, so the solver's result", solved.outputs[0], costs.shape
        )
    return dims


def _check_dims(dims: int, y: Tensor) -> None:
    if dims > y.dim():
        raise ValueError(f"dims={dims}, but the input has shape {tuple(y.shape)}")

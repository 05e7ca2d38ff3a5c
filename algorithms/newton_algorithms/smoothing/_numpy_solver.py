"""Adapts a solver of one NumPy problem to batches of tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_count, promote

from ._perturbation import NegativeCostError, Solver, admit_costs, check_solver


def numpy_solver(solver: Solver, *, dims: int, nonnegative: bool = False) -> Callable[..., Tensor]:
    """Let a function of one NumPy problem take tensors with any batch axes, on any device.

    Args:
        solver: Called as `solver(costs, *args, **kwargs)` for each problem, on the host, with costs in
            float64. It returns an array, a number, or a tuple of `dims` index arrays, which is read as the
            places of the ones in a 0/1 mask.
        dims: The number of axes of one problem.
        nonnegative: Whether to refuse negative costs, and pass those that noise made negative as zero.

    Returns:
        A solver for `smoothed`, `FenchelYoungLoss`, `blackbox` and `imle`.

    Examples:
        >>> from scipy.optimize import linear_sum_assignment
        >>> numpy_solver(linear_sum_assignment, dims=2)(torch.tensor([[[4.0, 1.0], [2.0, 3.0]]]))
        tensor([[[0., 1.],
                 [1., 0.]]])
    """
    check_solver(solver)
    check_count("dims", dims)
    return _NumpySolver(solver, dims, nonnegative)


class _NumpySolver:
    def __init__(self, solver: Solver, dims: int, nonnegative: bool) -> None:
        self._solver, self.problem_dims, self._nonnegative = solver, dims, nonnegative

    def __call__(self, costs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        costs, dtype = promote("costs", costs)
        if costs.dim() < self.problem_dims:
            raise ValueError(
                f"a problem has {self.problem_dims} axes, but costs has shape {tuple(costs.shape)}"
            )
        costs = admit_costs(costs, self.problem_dims, nonnegative=self._nonnegative)
        run = torch.compiler.disable(self._solve_each) if torch.compiler.is_compiling() else self._solve_each
        return run(costs, args, kwargs).to(costs.device, dtype)

    def _solve_each(self, costs: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        batch, shape = costs.shape[: -self.problem_dims], costs.shape[-self.problem_dims :]
        problems = costs.numpy(force=True).astype(np.float64).reshape(math.prod(batch), *shape)
        if self._nonnegative and (problems < 0).any():
            raise NegativeCostError(f"the solver takes no negative costs; got {np.nanmin(problems):g}")
        results = [self._solver(problem, *args, **kwargs) for problem in problems]
        if results and not isinstance(results[0], tuple):
            stacked = np.array(results, dtype=np.float64)
            return torch.from_numpy(stacked).reshape((*batch, *stacked.shape[1:]))
        masks = np.zeros(problems.shape)
        for mask, indices in zip(masks, results, strict=True):
            if len(indices) != len(shape):
                raise ValueError(
                    f"a tuple from the solver must hold {len(shape)} index arrays; got {len(indices)}"
                )
            mask[indices] = 1
        return torch.from_numpy(masks).reshape(costs.shape)

"""Adapts a solver of one NumPy problem to batches of tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_count, promote

from ._declaration import Declaration, Instance, Solver, check_solver
from ._perturbed import NegativeCostError, admit_costs
from ._solutions import aligned


def numpy_solver(solver: Solver, *, dims: int, nonnegative: bool = False) -> Callable[..., Tensor]:
    """Let a function of one NumPy problem take tensors with any batch axes, on any device.

    A further argument that is a tensor holds data for each problem. It starts with the batch axes of the
    costs, which broadcast, and the function gets its problem's part as NumPy. Any other argument, such as an
    array or a number, reaches every problem whole.

    Args:
        solver: Called as `solver(costs, *args, **kwargs)` for each problem, on the host, with costs in
            float64. It returns an array, a number, or a tuple of `dims` index arrays, which is read as the
            places of the ones in a 0/1 mask.
        dims: The number of axes of one problem.
        nonnegative: Whether to refuse negative costs, and pass those that noise made negative as zero.

    Returns:
        A solver for `smoothed`, `FenchelYoungLoss`, `SPOPlusLoss`, `regret`, `blackbox` and `imle`.

    Examples:
        >>> from scipy.optimize import linear_sum_assignment
        >>> numpy_solver(linear_sum_assignment, dims=2)(torch.tensor([[[4.0, 1.0], [2.0, 3.0]]]))
        tensor([[[0., 1.],
                 [1., 0.]]])
        >>> cheapest = numpy_solver(lambda costs, k: (costs.argsort()[:k],), dims=1)
        >>> cheapest(torch.tensor([[3.0, 1.0, 2.0], [3.0, 1.0, 2.0]]), torch.tensor([1, 2]))
        tensor([[0., 1., 0.],
                [0., 1., 1.]])
    """
    check_solver(solver)
    check_count("dims", dims)
    return _NumpySolver(solver, dims, nonnegative)


class _NumpySolver:
    def __init__(self, solver: Solver, dims: int, nonnegative: bool) -> None:
        self._solver, self._dims, self._nonnegative = solver, dims, nonnegative

    def __call__(self, costs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        costs, dtype = promote("costs", admit_costs(costs, self._dims, nonnegative=self._nonnegative))
        return self.declare(costs, *args, **kwargs).solve(costs[None], False)[0].to(dtype)

    def declare_dims(self, /, **_: Any) -> int:
        return self._dims

    def declare(self, costs: Tensor, /, *args: Any, **kwargs: Any) -> Declaration:
        if costs.dim() < self._dims:
            raise ValueError(f"a problem has {self._dims} axes, but costs has shape {tuple(costs.shape)}")
        batch = own = tuple(costs.shape[: -self._dims])
        for name, x in [*enumerate(args, 1), *kwargs.items()]:
            if isinstance(x, Tensor) and x.dim():
                pairs = list(zip(batch, x.shape, strict=False))
                if x.dim() < len(batch) or any(a != b and 1 not in (a, b) for a, b in pairs):
                    raise ValueError(
                        f"argument {name!r} has shape {tuple(x.shape)}, but a tensor holds data for each "
                        f"problem and must start with the batch axes {own}. Pass shared data as a NumPy "
                        "array."
                    )
                batch = tuple(b if a == 1 else a for a, b in pairs)
        solve = partial(self._solve_samples, batch, Instance(args, kwargs))
        return Declaration(self._dims, batch, self._nonnegative, False, solve)

    def _solve_samples(self, batch: tuple[int, ...], instance: Instance, samples: Tensor, _: bool) -> Tensor:
        run = torch.compiler.disable(self._solve_each) if torch.compiler.is_compiling() else self._solve_each
        costs = aligned(samples, 1 + len(batch) + self._dims)
        return run(costs.expand(-1, *batch, *[-1] * self._dims), instance).to(samples)

    def _solve_each(self, costs: Tensor, instance: Instance) -> Tensor:
        leading, shape = costs.shape[: -self._dims], costs.shape[-self._dims :]
        problems = costs.numpy(force=True).astype(np.float64, order="C").reshape(math.prod(leading), *shape)
        if self._nonnegative and (problems < 0).any():
            raise NegativeCostError(f"the solver takes no negative costs; got {np.nanmin(problems):g}")
        instances = _split(instance, leading[1:]) * len(costs)
        results = [
            self._solver(problem, *args, **kwargs)
            for problem, (args, kwargs) in zip(problems, instances, strict=True)
        ]
        if results and not isinstance(results[0], tuple):
            stacked = np.array(results, dtype=np.float64)
            return torch.from_numpy(stacked).reshape((*leading, *stacked.shape[1:]))
        masks = np.zeros(problems.shape)
        for mask, indices in zip(masks, results, strict=True):
            if len(indices) != len(shape):
                raise ValueError(
                    f"a tuple from the solver must hold {len(shape)} index arrays; got {len(indices)}"
                )
            mask[indices] = 1
        return torch.from_numpy(masks).reshape(costs.shape)


def _split(instance: Instance, batch: torch.Size) -> list[Instance]:
    """Each problem's own arguments."""
    count = batch.numel()
    if not any(isinstance(x, Tensor) for x in (*instance.args, *instance.kwargs.values())):
        return [instance] * count

    def parts(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [x] * count
        own = x.shape[len(batch) :]
        x = x.float() if x.dtype == torch.bfloat16 else x  # NumPy has no such type
        return x.expand((*batch, *own)).reshape(count, *own).numpy(force=True).copy()

    args, kwargs = [parts(x) for x in instance.args], {name: parts(x) for name, x in instance.kwargs.items()}
    return [
        Instance(tuple(x[index] for x in args), {name: x[index] for name, x in kwargs.items()})
        for index in range(count)
    ]

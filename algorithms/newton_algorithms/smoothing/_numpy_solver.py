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
from ._solutions import cast

_FEWEST_MARKED_AT_ONCE = 8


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
        batch = self._batch(costs, args, kwargs)
        return cast(self._solve(batch, Instance(args, kwargs), 0, costs), dtype)

    def declare_dims(self, /, **_: Any) -> int:
        return self._dims

    def declare(self, costs: Tensor, /, *args: Any, **kwargs: Any) -> Declaration:
        batch = self._batch(costs, args, kwargs)
        solve = partial(self._solve, batch, Instance(args, kwargs), 1)
        return Declaration(self._dims, batch, self._nonnegative, False, solve)

    def _batch(self, costs: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
        if costs.dim() < self._dims:
            raise ValueError(f"a problem has {self._dims} axes, but costs has shape {tuple(costs.shape)}")
        batch = own = tuple(costs.shape)[: -self._dims]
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
        return batch

    def _solve(
        self, batch: tuple[int, ...], instance: Instance, sample_axes: int, costs: Tensor, _: bool = False
    ) -> Tensor:
        """`costs` has `sample_axes` axes, 0 or 1, before those that broadcast to the batch."""
        run = torch.compiler.disable(self._solve_each) if torch.compiler.is_compiling() else self._solve_each
        results = run(costs, sample_axes, batch, instance)
        return results if costs.is_cpu else results.to(costs.device)

    def _solve_each(
        self, costs: Tensor, sample_axes: int, batch: tuple[int, ...], instance: Instance
    ) -> Tensor:
        given = costs.numpy(force=True)
        leading, shape = given.shape[:sample_axes] + batch, given.shape[-self._dims :]
        if given.shape != leading + shape:
            given = np.broadcast_to(given, leading + shape)
        problems = given.astype(np.float64, order="C").reshape(math.prod(leading), *shape)
        if self._nonnegative and (problems < 0).any():
            raise NegativeCostError(f"the solver takes no negative costs; got {np.nanmin(problems):g}")
        if instance.args or instance.kwargs:
            instances = _split(instance, batch) * math.prod(leading[:sample_axes])
            pairs = zip(problems, instances, strict=True)
            results = [self._solver(problem, *args, **kwargs) for problem, (args, kwargs) in pairs]
        else:
            results = [self._solver(problem) for problem in problems]
        if results and not isinstance(results[0], tuple):
            stacked = np.array(results, dtype=np.float64)
            return cast(torch.from_numpy(stacked.reshape(leading + stacked.shape[1:])), costs.dtype)
        masks = np.zeros(problems.shape, given.dtype)
        _mark(masks, results)
        return torch.from_numpy(masks.reshape(given.shape))


def _mark(masks: np.ndarray, results: list[tuple[Any, ...]]) -> None:
    """Set the entries of each mask that its result indexes."""
    dims = masks.ndim - 1
    if len(results) >= _FEWEST_MARKED_AT_ONCE and (places := _stacked(results, dims)) is not None:
        masks[(np.arange(len(masks))[:, None], *places)] = 1
        return
    for index, indices in enumerate(results):
        if len(indices) != dims:
            raise ValueError(f"a tuple from the solver must hold {dims} index arrays; got {len(indices)}")
        masks[index][indices] = 1


def _stacked(results: list[tuple[Any, ...]], dims: int) -> np.ndarray | None:
    """As (dims, problems, ones), if all the results are integer vectors of one length."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind == "i" for x in results[0]):
        return None
    try:
        places = np.array(results)
    except ValueError:
        return None
    fits = places.dtype.kind == "i" and places.ndim == 3 and places.shape[1] == dims
    return places.transpose(1, 0, 2) if fits else None


def _split(instance: Instance, batch: tuple[int, ...]) -> list[Instance]:
    """Each problem's own arguments."""
    count = math.prod(batch)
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

"""The squared error of a smoothed solver, with its Hessian in closed form."""

from typing import Any, Literal

from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, promote, reduce

from ._declaration import Instance
from ._hessians import SampledHessians
from ._noise import by_problem, project
from ._smoothed import Smoothed
from ._solutions import as_label


class SmoothedSquaredError(nn.Module):
    """‖solver(y) − target‖², summed over each problem: "smoothing the algorithm".

    Writing that expression yourself gives the same numbers. This class hands `NewtonLoss` the Hessian from a
    few matrix products, in place of one backward pass per entry of y.
    Arguments after `target` go on to the solver.

    Args:
        solver: The result of `smoothed`, called with `dims`.
        reduction: "mean" or "sum" over problems, or "none".

    Examples:
        >>> import torch
        >>> from newton_algorithms import shortest_path, smoothed
        >>> loss = SmoothedSquaredError(smoothed(shortest_path, sigma=0.01, dims=2))
        >>> loss(torch.tensor([[1.0, 2.0], [3.0, 1.0]]), torch.tensor([[1, 0], [1, 1]]))
        tensor(1.)
    """

    def __init__(self, solver: Smoothed, *, reduction: Literal["mean", "sum", "none"] = "mean") -> None:
        super().__init__()
        if not isinstance(solver, Smoothed) or solver.output_dims is None:
            raise TypeError("solver must be the result of smoothed(..., dims=...)")
        check_choice("reduction", reduction, REDUCTIONS)
        self.solver, self.reduction, self.output_dims = solver, reduction, solver.output_dims

    def forward(self, y: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y, dtype = promote("y", y)
        y = self.solver.unshared(y, Instance(args, kwargs))
        solution, batch = self.solver(y, *args, **kwargs), y.shape[: y.dim() - self.output_dims]
        errors = by_problem((solution - as_label("target", target, solution.shape, solution))[None], batch)
        return reduce(errors.square().sum(-1).view(batch), self.reduction).to(dtype)

    def derivatives(
        self, y: Tensor, target: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        y, dtype = promote("y", y)
        instance = Instance(args, kwargs)
        if self.solver.unshared(y, instance) is not y:
            return None
        mean, epsilon, deltas, batch = self.solver.sample(y, instance)
        errors = by_problem((mean - as_label("target", target, mean.shape, mean))[None], batch)[0]
        if errors.requires_grad:
            return None
        slopes = 2 * project(deltas, errors).unsqueeze(-1)
        losses = errors.square().sum(-1).view(batch).to(dtype)
        return losses, *self.solver.estimate(y, epsilon, slopes, 2**0.5 * deltas)

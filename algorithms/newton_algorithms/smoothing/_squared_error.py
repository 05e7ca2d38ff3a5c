"""The squared error of a smoothed solver, with its Hessian in closed form."""

from typing import Literal

from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_shape, promote, reduce

from ._hessians import SampledHessians
from ._noise import by_problem, project
from ._smoothed import Smoothed


class SmoothedSquaredError(nn.Module):
    """‖solver(y) − target‖², summed over each problem: "smoothing the algorithm".

    Writing that expression yourself gives the same numbers. This class hands `NewtonLoss` the Hessian from a
    few matrix products, in place of one backward pass per entry of y.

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

    def forward(self, y: Tensor, target: Tensor) -> Tensor:
        y, dtype = promote("y", y)
        solution, batch = self.solver(y), y.shape[: y.dim() - self.output_dims]
        check_shape("target", target, solution.shape)
        errors = by_problem((solution - target.to(y.dtype))[None], batch)
        return reduce(errors.square().sum(-1).view(batch), self.reduction).to(dtype)

    def derivatives(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        y, dtype = promote("y", y)
        mean, epsilon, deltas, batch = self.solver.sample(y, (), {})
        check_shape("target", target, mean.shape)
        errors = by_problem((mean - target.to(y.dtype))[None], batch)[0]
        if errors.requires_grad:
            return None
        slopes = 2 * project(deltas, errors).unsqueeze(-1)
        losses = errors.square().sum(-1).view(batch).to(dtype)
        return losses, *self.solver.estimate(y, epsilon, slopes, 2**0.5 * deltas)

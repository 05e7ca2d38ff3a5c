"""The squared error of a smoothed solver, with its Hessian in closed form."""

from typing import Any, Literal

from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, promote, reduce
from newton_losses._core.autograd import fused

from ._hessians import SampledHessians
from ._smoothed import Smoothed
from ._solutions import as_label, by_entry, cast, total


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
        samples = self.solver.sample(y, self.solver.bind(y, args, kwargs))
        mean, batch = samples.mean, samples.batch
        target = as_label("target", target, mean.shape, mean)
        errors, dims = mean - target, mean.dim() - len(batch)

        def loss(errors: Tensor) -> Tensor:
            return reduce(total(errors * errors, dims), self.reduction)

        def definition(y: Tensor) -> Tensor:
            return loss(self.solver.definition(samples, y) - target)

        def pull_back(cotangent: Tensor) -> Tensor:
            half_count = batch.numel() / 2 if self.reduction == "mean" else 0.5
            return self.solver.pull_back(samples, errors * by_entry(cotangent / half_count, dims))

        if errors.requires_grad:
            return definition(samples.y).to(dtype)
        return cast(fused(samples.y, (loss(errors), pull_back), definition), dtype)

    def derivatives(
        self, y: Tensor, target: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        y, dtype = promote("y", y)
        if (solver := self.solver.bind(y, args, kwargs)).is_shared:
            return None
        samples = self.solver.sample(y, solver)
        mean = samples.mean
        errors = mean - as_label("target", target, mean.shape, mean)
        if errors.requires_grad:
            return None
        slopes = samples.slopes(errors)
        losses = total(errors * errors, mean.dim() - len(samples.batch))
        return cast(losses, dtype), *self.solver.estimate(samples, slopes + slopes, is_squared=True)

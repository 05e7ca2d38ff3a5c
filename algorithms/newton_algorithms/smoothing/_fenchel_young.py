"""The Fenchel-Young loss of a perturbed solver."""

from typing import Literal

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_shape, promote, reduce
from newton_losses._core.autograd import fused

from ._hessians import Factors, SampledHessians
from ._noise import Distribution, Noise, by_problem, displacement, leave_one_out, only_movable, project
from ._perturbation import Solver, check_solution, check_solver, declared_dims, problem_dims, solve_samples


class FenchelYoungLoss(nn.Module):
    """How much more the true solution costs than the solver's, on average under noise (Berthet et al., 2020).

    For a solver s that minimises ⟨z, s⟩, the true solution s*, and z = costs − σε:

        loss = E⟨z, s* − s(z)⟩ ≥ 0        gradient = s* − E s(z)        Hessian = E[s(z) εᵀ] / σ

    All three come from one set of samples. For our path solvers z is clamped at 0, and the gradient is that
    of the clamped loss.

    Args:
        solver: Maps a batch of costs to solutions of the same shape. For a maximiser, negate its input.
        sigma: The noise's scale, in units of cost.
        samples: Perturbations per problem.
        noise: "normal", or "gumbel" shifted to mean zero.
        generator: The source of the noise. By default torch's own.
        dims: How many trailing axes of the costs make one problem. Our solvers tell us. Otherwise the first
            axis is the batch, unless it is the only one.
        reduction: "mean" or "sum" over problems, or "none".

    Examples:
        >>> from newton_algorithms import shortest_path
        >>> costs = torch.tensor([[1.0, 2.0], [3.0, 1.0]], requires_grad=True)
        >>> loss = FenchelYoungLoss(shortest_path, sigma=1e-6)(costs, torch.tensor([[1, 0], [1, 1]]))
        >>> loss.backward()
        >>> round(loss.item(), 3), costs.grad.round().tolist()
        (3.0, [[0.0, 0.0], [1.0, 0.0]])
    """

    def __init__(
        self,
        solver: Solver,
        *,
        sigma: float = 0.1,
        samples: int = 10,
        noise: Distribution = "normal",
        generator: torch.Generator | None = None,
        dims: int | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        check_solver(solver, dims)
        check_choice("reduction", reduction, REDUCTIONS)
        self.solver, self.reduction = solver, reduction
        self.output_dims = declared_dims(solver) if dims is None else dims
        self._noise = Noise(noise, sigma, samples, generator)

    def forward(self, costs: Tensor, true_solution: Tensor) -> Tensor:
        costs, dtype = promote("costs", costs)
        losses, epsilon, gradients = self._sample(costs.detach(), true_solution)

        def definition(costs: Tensor) -> Tensor:
            """Adds zero, with the sampled gradient and Hessian."""
            shift = displacement(costs).reshape(epsilon.shape[1:])
            slopes, scores = project(gradients, shift), project(self._noise.score(epsilon), shift)
            expansion = slopes - leave_one_out(slopes) * scores / (2 * self._noise.sigma)
            return reduce(losses + expansion.mean(0).view(losses.shape), self.reduction)

        def pull_back(cotangent: Tensor) -> Tensor:
            count = epsilon.shape[0] * (epsilon.shape[1] if self.reduction == "mean" else 1)
            return only_movable(gradients.sum(0) * (cotangent.reshape(-1, 1) / count), costs)

        if losses.requires_grad:
            return definition(costs).to(dtype)
        loss = reduce(losses.detach(), self.reduction)
        return fused(costs, (loss, pull_back), definition).to(dtype)

    def derivatives(
        self, costs: Tensor, true_solution: Tensor
    ) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        if isinstance(true_solution, Tensor) and true_solution.requires_grad:
            return None
        costs, dtype = promote("costs", costs)
        losses, epsilon, gradients = self._sample(costs, true_solution)

        def factors() -> Factors:
            movable = costs.isfinite().reshape(epsilon.shape[1:]).to(costs.dtype)
            scores = self._noise.score(epsilon) * (movable / (-len(epsilon) * self._noise.sigma))
            return leave_one_out(gradients), scores, None

        return losses.to(dtype), gradients.mean(0).view(costs.shape), SampledHessians(factors)

    def _sample(self, costs: Tensor, true_solution: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The losses; and ε and each sample's own gradients, as (samples, N, m)."""
        check_shape("true_solution", true_solution, costs.shape)
        epsilon = self._noise.draw(costs)
        perturbed = costs.sub(epsilon, alpha=self._noise.sigma)
        solved = solve_samples(self.solver, perturbed)
        check_solution(solved.outputs[0], costs)
        batch = costs.shape[: costs.dim() - problem_dims(costs, solved, self.output_dims)]

        largest = torch.finfo(costs.dtype).max  # a finite wall keeps ∞ × 0 away
        perturbed = perturbed.clamp(0 if solved.clamped else -largest, largest)
        gaps = true_solution.to(costs.dtype) - solved.outputs.detach()
        losses = by_problem(perturbed * gaps, batch).sum(-1).mean(0).view(batch)
        gradients = gaps * perturbed.sign() if solved.clamped else gaps
        return losses, by_problem(epsilon, batch), by_problem(gradients, batch)

    def extra_repr(self) -> str:
        return f"sigma={self._noise.sigma}, samples={self._noise.samples}, noise={self._noise.distribution!r}"

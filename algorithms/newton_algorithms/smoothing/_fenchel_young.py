"""The Fenchel-Young loss of a perturbed solver."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_real, promote, reduce
from newton_losses._core.autograd import fused

from ._declaration import Solver, check_solver, check_wrapper_dims, declared_dims
from ._gaps import Gaps
from ._hessians import Factors, SampledHessians
from ._noise import Distribution, Noise, by_problem, leave_one_out, only_movable
from ._solutions import aligned, as_label, by_entry, cast, total
from ._solving import BoundSolver, solution_dims


class _Samples(NamedTuple):
    """`epsilon` is (samples, *costs.shape), and so are `factors`, which are ∂z/∂costs unless that is 1."""

    epsilon: Tensor
    factors: Tensor | None
    gaps: Gaps
    dims: int

    def gradients(self) -> Tensor:
        """Each sample's own, where the solutions are dense."""
        assert self.gaps.dense is not None
        return self.gaps.dense if self.factors is None else self.gaps.dense * self.factors


class FenchelYoungLoss(nn.Module):
    """How much more the true solution costs than the solver's, on average under noise (Berthet et al., 2020).

    For a solver s that minimises ⟨z, s⟩, the true solution s*, and z = costs − σε:

        loss = E⟨z, s* − s(z)⟩ ≥ 0        gradient = s* − E s(z)        Hessian = E[s(z) εᵀ] / σ

    All three come from one set of samples. For a solver that takes no negative costs, s(z) is its solution at
    max(z, 0) together with every entry where z < 0, so that predictions recover from below zero.

    Called as `loss(costs, true_solution, *instance, **instance)`, where the instance goes on to the solver.
    Problems may share their costs, and then share their noise too. `true_solution` may be sparse.

    Args:
        solver: Maps a batch of costs to solutions of the same shape.
        maximize: Whether the solver maximises. Then z = costs + σε, and the loss is E⟨z, s(z) − s*⟩.
        sigma: The noise's scale, in units of cost: a number, or a tensor that broadcasts to the costs.
        samples: Perturbations per problem.
        noise: "normal", or "gumbel" shifted to mean zero.
        multiplicative: Whether z = costs · exp(∓σε − σ²/2), which keeps each sign (Dalle et al., 2022).
        generator: The source of the noise. By default torch's own.
        dims: How many trailing axes of the costs make one problem. Our solvers tell us. Otherwise the first
            axis is the batch, unless it is the only one.
        exact: Whether the solver's solutions are optimal, so that a true solution that beats one is an error.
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
        maximize: bool = False,
        sigma: float | Tensor = 0.5,
        samples: int = 10,
        noise: Distribution = "normal",
        multiplicative: bool = False,
        generator: torch.Generator | None = None,
        dims: int | None = None,
        exact: bool = True,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        check_solver(solver, dims)
        check_choice("reduction", reduction, REDUCTIONS)
        self.solver, self.maximize, self.exact, self.reduction = solver, maximize, exact, reduction
        self._dims, self.output_dims = dims, declared_dims(solver) if dims is None else dims
        self._noise = Noise(noise, sigma, samples, generator, multiplicative, sign=1 if maximize else -1)

    def forward(self, costs: Tensor, true_solution: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        costs, dtype = promote("costs", costs)
        epsilon, factors, gaps, dims = self._sample(costs.detach(), true_solution, args, kwargs)
        losses = gaps.losses

        def definition(costs: Tensor) -> Tensor:
            """Adds zero, with the sampled gradient and Hessian."""
            shift = self._noise.displacement(costs)
            slopes = gaps.inner(shift.expand_as(epsilon) if factors is None else shift * factors)
            scores = self._noise.score(epsilon) * (shift * self._noise.inverse_scale(costs))
            scores = total(aligned(scores, true_solution.dim() + 1), dims)
            return reduce(losses + (slopes + leave_one_out(slopes) * scores / 2).mean(0), self.reduction)

        def pull_back(cotangent: Tensor) -> Tensor:
            count = self._noise.samples * (losses.numel() if self.reduction == "mean" else 1)
            gradient = gaps.sum(factors) * by_entry(cotangent / count, dims)
            return gradient if gaps.is_finite else only_movable(gradient, costs)

        if losses.requires_grad or true_solution.shape != costs.shape:
            return definition(costs).to(dtype)
        loss = losses.detach() if self.reduction == "none" else reduce(losses, self.reduction)
        return cast(fused(costs, (loss, pull_back), definition), dtype)

    def derivatives(
        self, costs: Tensor, true_solution: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        check_real("true_solution", true_solution)
        if true_solution.requires_grad or true_solution.shape != costs.shape:
            return None
        costs, dtype = promote("costs", costs)
        samples = self._sample(costs, true_solution, args, kwargs)
        check_wrapper_dims(self.output_dims, samples.dims)
        losses, count = samples.gaps.losses, self._noise.samples
        gradient = samples.gaps.sum(samples.factors) / count

        def factors() -> Factors:
            scores = self._noise.score(samples.epsilon) * (self._noise.inverse_scale(costs) / count)
            diagonal = self._noise.displacement_curvature(costs, gradient)
            return (
                leave_one_out(by_problem(samples.gradients(), losses.shape)),
                by_problem(scores, losses.shape),
                None if diagonal is None else by_problem(diagonal[None], losses.shape)[0],
            )

        return cast(losses, dtype), gradient, SampledHessians(factors)

    def _sample(
        self, costs: Tensor, true_solution: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Samples:
        check_real("true_solution", true_solution)
        epsilon = self._noise.draw(costs)
        perturbed, factors = self._noise.perturb(costs, epsilon)
        solved = BoundSolver(self.solver, costs, args, kwargs).solve(
            perturbed, self._dims, may_be_sparse=True
        )
        dims = solution_dims(costs, solved)
        truth = as_label("true_solution", true_solution, solved.outputs.shape[1:], costs)
        gaps = Gaps(perturbed, truth, solved, dims, self.maximize)
        if self.exact:
            gaps.check("true_solution")
        return _Samples(epsilon, factors, gaps, dims)

    def extra_repr(self) -> str:
        return f"sigma={self._noise.sigma}, samples={self._noise.samples}, noise={self._noise.distribution!r}"

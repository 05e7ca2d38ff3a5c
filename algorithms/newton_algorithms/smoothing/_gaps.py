"""The difference between true solutions and a solver's, from which the losses with a margin are made."""

import math

from torch import Tensor

from newton_losses._core.torch_private import is_concrete

from .._backends import kernels
from ._solutions import aligned, check_excess, finite, inner, sample_mean, total
from ._solving import Solved


class Gaps:
    """For samples of costs z, the g that makes ⟨z, g⟩ the amount by which the truth is worse than the best.

    For a minimiser g = truth − s(z). One that reads negative costs as zero would leave them no gradient.
    So its solutions are completed with every entry of negative cost. That is the exact minimiser over the
    solutions and their supersets, which keeps the loss convex and lifts each wrongly negative cost. A
    maximiser's solutions drop those entries instead.

    Attributes:
        dense: g itself, (samples, *truth.shape), unless the solutions are sparse.
        losses: Each problem's ⟨z, g⟩, averaged over the samples.
        is_finite: Whether every z is known to be.
    """

    def __init__(self, costs: Tensor, truth: Tensor, solved: Solved, dims: int, maximize: bool) -> None:
        solutions = solved.outputs.detach() if solved.outputs.requires_grad else solved.outputs
        self._costs, self._truth, self._solutions, self._dims = costs, truth, solutions, dims
        self._sign, completes = -1 if maximize else 1, solved.minimises or not maximize
        # The sign of the costs that were read as zero. A maximiser made of a minimiser has negated its input.
        clamped = (1 if maximize and solved.minimises else -1) if solved.nonnegative else 0
        self.dense: Tensor | None = None
        self._sum: Tensor | None = None
        self._clamped: Tensor | None = None
        self._least, found = -math.inf, None
        if _suit_a_kernel(costs, truth, solutions):
            kernel = kernels("smoothing", "cpu")["gaps"]
            found = kernel(costs, truth, solutions, dims, (self._sign, clamped, completes))
        self.is_finite = found is not None
        if found is None:
            self.losses = self._define(clamped, completes)
        else:
            self.dense, self._sum, self.losses, self._least = found

    def _define(self, clamped: int, completes: bool) -> Tensor:
        """Sets g, and returns the losses."""
        truth, solutions = self._truth, self._solutions
        self._costs = costs = finite(aligned(self._costs, solutions.dim()))
        if clamped:
            self._clamped = costs > 0 if clamped > 0 else costs < 0
        if not solutions.is_sparse:
            self._truth = truth = truth.to_dense() if truth.is_sparse else truth
            if self._clamped is not None:
                bound = truth.clamp(min=1) if completes else truth.clamp(max=0)
                solutions = bound.where(self._clamped, solutions)
            self.dense = solutions - truth if self._sign < 0 else truth - solutions
        return sample_mean(self.inner(costs))

    def sum(self, factors: Tensor | None = None) -> Tensor:
        """Σ g · factors over the samples, where the solutions are dense."""
        assert self.dense is not None
        if factors is not None:
            return (self.dense * factors).sum(0)
        return self.dense.sum(0) if self._sum is None else self._sum

    def inner(self, x: Tensor) -> Tensor:
        """⟨x, g⟩ as (samples, *batch), for x of shape (samples, *costs.shape)."""
        x, dims = aligned(x, self._solutions.dim()), self._dims
        if self.dense is not None:
            return inner(x, self.dense, dims)
        own = inner(x, self._truth, dims)
        if self._clamped is not None:
            own, x = own - total(x * self._clamped, dims), x * ~self._clamped
        return self._sign * (own - inner(x, self._solutions, dims))

    def check(self, name: str) -> None:
        """Raise where the truth beats the solver."""
        if self._least >= 0:
            return

        def sizes() -> Tensor:
            return inner(self._costs.abs(), self._truth.abs(), self._dims).mean(0)

        sense = "minimises (pass maximize=False)" if self._sign < 0 else "maximises (pass maximize=True)"
        check_excess(
            self.losses,
            sizes,
            f"{name}{{}} is better than the solver's solution, so the loss would be negative. Either it is "
            f"no feasible solution of that problem, or the solver {sense}, or it is a heuristic (pass "
            "exact=False).",
        )


def _suit_a_kernel(costs: Tensor, truth: Tensor, solutions: Tensor) -> bool:
    """Whether they are numbers on the CPU, with costs for each problem, and the truth needs no gradient."""
    return (
        is_concrete(costs)
        and type(truth) is type(solutions) is Tensor
        and costs.is_cpu
        and costs.shape == solutions.shape
        and costs.numel() > 0
        and truth.dim() > 0
        and not (truth.requires_grad or solutions.is_sparse)
    )

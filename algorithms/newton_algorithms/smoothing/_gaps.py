"""The difference between true solutions and a solver's, from which the losses with a margin are made."""

from torch import Tensor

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
    """

    def __init__(self, costs: Tensor, truth: Tensor, solved: Solved, dims: int, maximize: bool) -> None:
        solutions = solved.outputs.detach() if solved.outputs.requires_grad else solved.outputs
        costs = finite(aligned(costs, solutions.dim()))
        self._costs, self._truth, self._solutions, self._dims = costs, truth, solutions, dims
        self._sign, self._completes = -1 if maximize else 1, solved.minimises or not maximize
        self._clamped: Tensor | None = None
        if solved.nonnegative:  # a maximiser made of a minimiser has negated its input
            self._clamped = costs > 0 if maximize and solved.minimises else costs < 0

        self.dense: Tensor | None = None
        if not solutions.is_sparse:
            self._truth = truth = truth.to_dense() if truth.is_sparse else truth
            if self._clamped is not None:
                bound = truth.clamp(min=1) if self._completes else truth.clamp(max=0)
                solutions = bound.where(self._clamped, solutions)
            self.dense = solutions - truth if maximize else truth - solutions
        self.losses = sample_mean(self.inner(costs))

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

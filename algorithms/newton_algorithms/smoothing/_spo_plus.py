"""Predict-then-optimise: the regret of a decision, and its convex surrogate."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_real, promote, reduce
from newton_losses._core.autograd import fused

from ._declaration import Solver, check_solver
from ._gaps import Gaps
from ._noise import displacement, is_finite
from ._solutions import aligned, as_label, by_entry, cast, check_excess, inner
from ._solving import BoundSolver, solution_dims


class SPOPlusLoss(nn.Module):
    """A convex upper bound on the regret of predicted costs ĉ (Elmachtoub and Grigas, 2022).

    For a solver s that minimises, the true costs c and their solution w = s(c):

        loss = ⟨2ĉ − c, w − s(2ĉ − c)⟩        gradient = 2 (w − s(2ĉ − c))

    The costs 2ĉ − c are often negative. A solver that takes none is completed as in `FenchelYoungLoss`, and
    the bound still holds. An infinite true cost stays a wall.

    Called as `loss(predicted_costs, true_costs, *instance, **instance)`, where the instance goes on to the
    solver. The keyword `true_solution` passes a stored w, which saves one of the two solver calls.

    Args:
        solver: Maps a batch of costs to solutions of the same shape.
        maximize: Whether the solver maximises, which negates the formulas.
        dims: As for `FenchelYoungLoss`.
        exact: As for `FenchelYoungLoss`.
        reduction: "mean" or "sum" over problems, or "none".

    Examples:
        >>> predicted = torch.tensor([2.0, 1.0], requires_grad=True)
        >>> loss = SPOPlusLoss(lambda c: c == c.min())(predicted, torch.tensor([1.0, 3.0]))
        >>> loss.backward()
        >>> loss.item(), predicted.grad
        (4.0, tensor([ 2., -2.]))
    """

    def __init__(
        self,
        solver: Solver,
        *,
        maximize: bool = False,
        dims: int | None = None,
        exact: bool = True,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        check_solver(solver, dims)
        check_choice("reduction", reduction, REDUCTIONS)
        self.solver, self.maximize, self.exact, self.reduction = solver, maximize, exact, reduction
        self.output_dims = dims

    def forward(
        self,
        predicted_costs: Tensor,
        true_costs: Tensor,
        *args: Any,
        true_solution: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        predicted, true, dtype = _check_costs(predicted_costs, true_costs)
        fixed = true.detach()
        solver = BoundSolver(self.solver, fixed, args, kwargs)
        reflected = _reflect(predicted.detach(), fixed)[None]
        solved = solver.solve(reflected, self.output_dims, may_be_sparse=True)
        dims, shape = solution_dims(predicted, solved), solved.outputs.shape[1:]
        if true_solution is None:
            best = solver.solve(fixed[None], dims, may_clamp=False, may_be_sparse=True)
            true_solution = best.outputs[0].detach()
        gaps = Gaps(
            reflected, as_label("true_solution", true_solution, shape, predicted), solved, dims, self.maximize
        )
        if self.exact:
            gaps.check("the true costs' solution")

        def definition(predicted: Tensor) -> Tensor:
            shift = displacement(_reflect(predicted, true))
            return reduce(gaps.losses + gaps.inner(shift[None])[0], self.reduction)

        def pull_back(cotangent: Tensor) -> Tensor:
            count = gaps.losses.numel() if self.reduction == "mean" else 1
            return gaps.sum() * by_entry(cotangent * (2 / max(count, 1)), dims)

        if true.requires_grad or gaps.losses.requires_grad or shape != predicted.shape:
            return definition(predicted).to(dtype)
        loss = gaps.losses.clone() if self.reduction == "none" else reduce(gaps.losses, self.reduction)
        return cast(fused(predicted, (loss, pull_back), definition), dtype)


def _reflect(predicted: Tensor, true: Tensor) -> Tensor:
    """2ĉ − c, but for walls."""
    reflected = predicted + (predicted - true)
    return reflected if is_finite(true) else reflected.where(true.abs() < math.inf, true)


def regret(
    solver: Solver,
    predicted_costs: Tensor,
    true_costs: Tensor,
    *args: Any,
    maximize: bool = False,
    relative: bool = False,
    dims: int | None = None,
    exact: bool = True,
    **kwargs: Any,
) -> Tensor:
    """How much more the decision made on predicted costs ĉ truly costs than the best: ⟨c, s(ĉ) − s(c)⟩.

    A solver that takes no negative costs gets negative predictions as zero. There is no gradient.

    Args:
        solver: Called as `solver(costs, *args, **kwargs)`.
        predicted_costs: ĉ.
        true_costs: c.
        *args: Data for each instance, passed on to the solver.
        maximize: Whether the solver maximises, which negates the formula.
        relative: Whether to return one number: the total regret over the total size of the optimal costs.
        dims: As for `FenchelYoungLoss`.
        exact: Whether the solver's solutions are optimal, so that a negative regret is an error.
        **kwargs: Passed on to the solver.

    Returns:
        Each problem's regret, unless `relative`.

    Examples:
        >>> regret(lambda c: c == c.min(), torch.tensor([2.0, 1.0]), torch.tensor([1.0, 3.0]))
        tensor(2.)
    """
    check_solver(solver, dims)
    predicted, true, dtype = _check_costs(predicted_costs, true_costs)
    true = true.detach()
    bound, costs = BoundSolver(solver, true, args, kwargs), true[None]
    best = bound.solve(costs, dims, may_clamp=False, may_be_sparse=True)
    dims = solution_dims(true, best)
    decided = bound.solve(predicted.detach()[None], dims, may_be_sparse=True)
    costs = aligned(costs, best.outputs.dim())
    has_no_walls = is_finite(true)

    def price(costs: Tensor, solutions: Tensor) -> Tensor:
        """Infinite only for a solution that crosses a wall."""
        return inner(
            costs if has_no_walls or solutions.is_sparse else costs.where(solutions != 0, 0), solutions, dims
        )[0]

    optimal = price(costs, best.outputs)
    regrets = price(costs, decided.outputs) - optimal
    regrets = -regrets if maximize else regrets
    if exact:
        check_excess(
            regrets,
            lambda: price(costs.abs(), best.outputs.abs()),
            f"the regret{{}} is negative. Either the solver needs maximize={not maximize}, or it is a "
            "heuristic (pass exact=False).",
        )
        regrets = regrets.clamp_min(0)
    return cast((regrets.sum() / optimal.abs().sum() if relative else regrets).detach(), dtype)


def _check_costs(predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both in one dtype and shape. One may be shared by a batch of the other."""
    predicted, dtype = promote("predicted_costs", predicted)
    check_real("true_costs", true)
    true = cast(true, predicted.dtype)
    if true.shape == predicted.shape:
        return predicted, true, dtype
    pairs = list(zip(predicted.shape[::-1], true.shape[::-1], strict=False))
    if not pairs or pairs[0][0] != pairs[0][1] or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"true_costs must have the shape of predicted_costs, {tuple(predicted.shape)}, but for shared "
            f"batch axes; got {tuple(true.shape)}"
        )
    predicted, true = torch.broadcast_tensors(predicted, true)
    return predicted, true, dtype

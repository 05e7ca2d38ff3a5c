"""Gradients from a second solver call, on costs moved along the incoming gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from newton_losses._core.arguments import check_positive, promote
from newton_losses._core.autograd import Function, fused

from ._declaration import Solver, check_solver
from ._noise import Distribution, Noise
from ._solutions import aligned, cast, sample_mean
from ._solving import BoundSolver, solution_dims

_RELATIVE_STEP = 1.0  # by default, how far a typical entry of G moves its cost, in median costs


def blackbox(
    solver: Solver, *, step: float | None = None, maximize: bool = False, dims: int | None = None
) -> Callable[..., Tensor]:
    """Give a minimising solver s the gradient (s(c + λG) − s(c)) / λ (Vlastelica et al., 2020).

    G is the incoming gradient. Our path solvers read negative entries of c + λG as zero where they must.
    There is no second derivative.

    Args:
        solver: Called as `solver(costs, *args, **kwargs)`. It returns solutions shaped like the costs.
        step: The published λ, which goes with the loss's scale. By default each problem gets the λ at which
            a typical entry of λG is as large as its median cost. The gradient is then proportional to G,
            whatever the loss's scale and the batch's size.
        maximize: Whether the solver maximises. Then the gradient is (s(c) − s(c − λG)) / λ.
        dims: How many trailing axes make one problem, as for `FenchelYoungLoss`.

    Returns:
        A function with the solver's arguments and its exact result.

    Examples:
        >>> cheapest = blackbox(lambda c: c == c.min(), step=2.0)
        >>> costs = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> cheapest(costs)[0].backward()  # a loss for choosing the first item
        >>> costs.grad
        tensor([-0.5000,  0.5000])
    """
    return _Interpolated(solver, step, maximize, dims, None)


def imle(
    solver: Solver,
    *,
    step: float | None = None,
    maximize: bool = False,
    sigma: float | Tensor = 0.1,
    samples: int = 1,
    noise: Distribution = "gumbel",
    multiplicative: bool = False,
    generator: torch.Generator | None = None,
    dims: int | None = None,
) -> Callable[..., Tensor]:
    """Implicit maximum likelihood (Niepert et al., 2021): `blackbox` at z = c − σε, averaged over samples.

    The result is the mean of s(z), and the gradient the mean of (s(z + λG) − s(z)) / λ over the same z.
    For a solver that takes no negative costs, z is first raised to zero. There is no second derivative.

    Args:
        solver: As for `blackbox`.
        step: λ, as for `blackbox`.
        maximize: Whether the solver maximises. Then z = c + σε.
        sigma: The noise's scale, in units of cost: a number, or a tensor that broadcasts to the costs.
        samples: Perturbations per problem.
        noise: "gumbel" shifted to mean zero, or "normal".
        multiplicative: Whether z = c · exp(∓σε − σ²/2), which keeps each cost's sign.
        generator: The source of the noise. By default torch's own.
        dims: As for `blackbox`.

    Returns:
        A function with the solver's arguments.

    Examples:
        Under Gumbel noise the cheapest item is drawn from softmax(−c/σ).

        >>> cheapest = imle(lambda c: c == c.amin(-1, keepdim=True), sigma=1.0, samples=100)
        >>> cheapest(torch.tensor([0.0, 1.3863]).expand(1000, 2)).mean(0).round(decimals=1)
        tensor([0.8000, 0.2000])
    """
    source = Noise(noise, sigma, samples, generator, multiplicative, sign=1 if maximize else -1)
    return _Interpolated(solver, step, maximize, dims, source)


@dataclass(frozen=True, eq=False)
class _Interpolated:
    solver: Solver
    step: float | None
    maximize: bool
    dims: int | None
    noise: Noise | None

    def __post_init__(self) -> None:
        check_solver(self.solver, self.dims)
        if self.step is not None:
            check_positive("step", self.step)

    def __call__(self, costs: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        costs, dtype = promote("costs", costs)
        fixed, noise = costs.detach(), self.noise
        solver = BoundSolver(self.solver, fixed, args, kwargs)
        inputs = fixed[None] if noise is None else noise.perturb(fixed, noise.draw(fixed))[0]
        solved = solver.solve(inputs, self.dims, may_clamp=noise is not None)
        dims, solutions = solution_dims(costs, solved), solved.outputs.detach()
        if solutions.shape != inputs.shape:  # problems that share their costs each move their own copy
            costs = costs.expand(solutions.shape[1:])
            inputs = aligned(inputs, solutions.dim()).expand_as(solutions)

        def gradient(inputs: Tensor, solutions: Tensor, incoming: Tensor) -> Tensor:
            # A loss scaler must see its overflow in the gradient, and the solver must not see it at all.
            direction = incoming.nan_to_num(0.0, 0.0, 0.0)
            move, inverse_step = self._move(inputs, direction, dims)
            if solved.nonnegative and noise is not None:  # from far below zero, no move would be noticed
                inputs = inputs.clamp_max(0) if self.maximize and solved.minimises else inputs.clamp_min(0)
            others = solver.solve(inputs - move if self.maximize else inputs + move, dims).outputs.detach()
            change = solutions - others if self.maximize else others - solutions
            return sample_mean(change * inverse_step) + (incoming - incoming)

        found = sample_mean(solutions).clone(), partial(gradient, inputs, solutions)
        return cast(
            fused(costs, found, lambda x: _Interpolation.apply(x, inputs, solutions, gradient)), dtype
        )

    def _move(self, costs: Tensor, direction: Tensor, dims: int) -> tuple[Tensor, Tensor | float]:
        """λG and 1/λ."""
        if self.step is not None:
            return direction * self.step, 1 / self.step

        def rows(x: Tensor) -> Tensor:
            return x.flatten(-dims) if dims else x[..., None]

        def by_entry(x: Tensor) -> Tensor:
            return x.reshape((*x.shape[:-1], *[1] * dims))

        sizes = rows(direction).abs()
        if not sizes.numel():
            return direction, 1.0
        # Each |G| weighted by itself, so that the zeros of a sparse G do not count.
        shares = sizes / sizes.sum(-1, keepdim=True).clamp(min=torch.finfo(sizes.dtype).tiny)
        typical = by_entry((shares * sizes).sum(-1, keepdim=True))
        # The median ignores walls, be they infinite or only dear, and free entries.
        prices = rows(costs).abs()
        prices = prices.where((prices > 0) & (prices < torch.inf), torch.nan)
        reach = _RELATIVE_STEP * by_entry(prices.nanmedian(-1, keepdim=True).values.nan_to_num(1.0))
        return direction / typical.where(typical > 0, 1) * reach, typical / reach


class _Interpolation(Function):
    saves = ("costs", "inputs", "solutions")

    @staticmethod
    def forward(costs: Tensor, inputs: Tensor, solutions: Tensor, gradient: Callable[..., Tensor]) -> Tensor:
        return solutions.mean(0)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        costs, inputs, solutions = ctx.saved_tensors
        gradient = ctx.options(inputs, solutions, incoming.detach())
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            gradient = _Final.apply(gradient, costs, incoming)
        return gradient, None, None, None


class _Final(Function):
    """Ties a gradient to its inputs in order to refuse, where `once_differentiable` would give zero."""

    @staticmethod
    def forward(gradient: Tensor, *_: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("blackbox and imle have no second derivative; smoothed and FenchelYoungLoss do")

"""Gradients from a second solver call, on costs moved along the incoming gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from newton_losses._core.arguments import check_positive, promote
from newton_losses._core.autograd import Function, fused

from ._noise import Distribution, Noise
from ._perturbation import Solver, as_output, check_solution, check_solver, solve_samples


def blackbox(solver: Solver, *, step: float = 20.0) -> Callable[..., Tensor]:
    """Give a minimising solver s the gradient (s(c + λG) − s(c)) / λ (Vlastelica et al., 2020).

    G is the incoming gradient, so λ goes with the loss's scale: 20 suits a Hamming loss that is summed over
    cells and averaged over a batch of 70. Our path solvers read negative entries of c + λG as zero.
    There is no second derivative.

    Args:
        solver: Called as `solver(costs, *args, **kwargs)`. It returns solutions shaped like the costs.
        step: λ.

    Returns:
        A function with the solver's arguments and its exact result.

    Examples:
        >>> cheapest = blackbox(lambda c: c == c.min(), step=2.0)
        >>> costs = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> cheapest(costs)[0].backward()  # a loss for choosing the first item
        >>> costs.grad
        tensor([-0.5000,  0.5000])
    """
    check_solver(solver)
    check_positive("step", step)
    return partial(_interpolate, solver, step, None)


def imle(
    solver: Solver,
    *,
    step: float = 20.0,
    sigma: float = 0.1,
    samples: int = 1,
    noise: Distribution = "gumbel",
    generator: torch.Generator | None = None,
) -> Callable[..., Tensor]:
    """Implicit maximum likelihood (Niepert et al., 2021): `blackbox` at z = c − σε, averaged over samples.

    The result is the mean of s(z), and the gradient the mean of (s(z + λG) − s(z)) / λ over the same z.
    There is no second derivative.

    Args:
        solver: As for `blackbox`.
        step: λ, as for `blackbox`.
        sigma: The noise's scale, in units of cost.
        samples: Perturbations per problem.
        noise: "gumbel" shifted to mean zero, or "normal".
        generator: The source of the noise. By default torch's own.

    Returns:
        A function with the solver's arguments.

    Examples:
        Under Gumbel noise the cheapest item is drawn from softmax(−c/σ).

        >>> cheapest = imle(lambda c: c == c.amin(-1, keepdim=True), sigma=1.0, samples=100)
        >>> cheapest(torch.tensor([0.0, 1.3863]).expand(1000, 2)).mean(0).round(decimals=1)
        tensor([0.8000, 0.2000])
    """
    check_solver(solver)
    check_positive("step", step)
    return partial(_interpolate, solver, step, Noise(noise, sigma, samples, generator))


def _mean(samples: Tensor) -> Tensor:
    return samples[0] if samples.shape[0] == 1 else samples.mean(0)


def _interpolate(
    solver: Solver, step: float, noise: Noise | None, costs: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    costs, dtype = promote("costs", costs)
    fixed = costs.detach()
    if noise is None:  # the solver gets a copy, since it may write into its input
        inputs, solutions = fixed[None], as_output(solver(fixed.clone(), *args, **kwargs), fixed)[None]
    else:
        inputs = fixed.sub(noise.draw(fixed), alpha=noise.sigma)
        solutions = solve_samples(solver, inputs, args, kwargs).outputs
    check_solution(solutions[0], costs)
    solutions = solutions.detach()

    def gradient(inputs: Tensor, solutions: Tensor, incoming: Tensor) -> Tensor:
        # A loss scaler must see its overflow in the gradient, and the solver must not see it at all.
        moved = inputs.add(incoming.nan_to_num(0.0, 0.0, 0.0), alpha=step)
        others = solve_samples(solver, moved, args, kwargs).outputs.detach()
        return _mean(others - solutions) / step + 0 * incoming

    found = _mean(solutions).clone(), partial(gradient, inputs, solutions)
    return fused(costs, found, lambda x: _Interpolation.apply(x, inputs, solutions, gradient)).to(dtype)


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

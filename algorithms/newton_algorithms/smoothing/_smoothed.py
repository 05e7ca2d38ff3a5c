"""Stochastic smoothing of any function."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, promote
from newton_losses._core.autograd import fused

from ._declaration import Solver, check_solver
from ._hessians import Factors, SampledHessians
from ._noise import Distribution, Noise, by_problem, leave_one_out
from ._solutions import cast
from ._solving import BoundSolver, problem_dims

VarianceReduction = Literal["baseline", "leave_one_out", "antithetic", "none"]


def smoothed(
    fn: Solver,
    *,
    sigma: float | Tensor = 0.1,
    samples: int = 10,
    noise: Distribution = "normal",
    multiplicative: bool = False,
    generator: torch.Generator | None = None,
    variance_reduction: VarianceReduction = "baseline",
    dims: int | None = None,
) -> "Smoothed":
    """Turn any function into a differentiable estimate of y ↦ E fn(y + σε) (Berthet et al., 2020).

    Smooth a solver and apply a loss to the result, or smooth a function that returns each problem's loss.
    Value and derivatives of every order come from one set of samples. With Δ = fn(y + σε) − fn(y) and
    normal noise:

        gradient = E[Δ ε] / σ        Hessian = E[Δ (εεᵀ − I)] / σ²

    Args:
        fn: Called as `fn(z, *args, **kwargs)` with z shaped like y. It returns a tensor or an array whose
            leading axes are the batch axes of y. Our path solvers read perturbed negative costs as zero.
        sigma: The noise's scale, in units of y: a number, or a tensor that broadcasts to y.
        samples: Perturbations per problem.
        noise: "normal", or "gumbel" shifted to mean zero.
        multiplicative: Whether fn gets y · exp(σε − σ²/2), which keeps each sign (Dalle et al., 2022).
        generator: The source of the noise. By default torch's own.
        variance_reduction: What Δ is measured from; none adds bias. "baseline" is fn(y), at one more call.
            "leave_one_out" is the mean of the other samples. "antithetic" is fn(y), with the noise drawn
            in opposite pairs. "none" is zero.
        dims: How many trailing axes of y make one problem. Our solvers tell us. Otherwise the first axis is
            the batch, unless y has only that axis or the result lacks it. Given `dims`, `NewtonLoss` gets
            a smoothed loss's Hessian from one matrix product.

    Returns:
        A function with the arguments of `fn`.

    Examples:
        A step becomes the normal distribution function, whose slope at 0 is 0.399.

        >>> step = smoothed(lambda y: y > 0, sigma=1.0, samples=100, dims=0)
        >>> y = torch.zeros(10_000, requires_grad=True)
        >>> step(y).sum().backward()
        >>> round(y.grad.mean().item(), 2)
        0.4
    """
    check_choice(
        "variance_reduction", variance_reduction, ("baseline", "leave_one_out", "antithetic", "none")
    )
    if variance_reduction == "leave_one_out":
        check_count("samples, with leave_one_out,", samples, 2)
    check_solver(fn, dims)
    source = Noise(noise, sigma, samples, generator, multiplicative, variance_reduction == "antithetic")
    return Smoothed(fn, source, variance_reduction, dims)


class Samples(NamedTuple):
    """`epsilon` is (samples, N, m), and `deltas` is (samples, N, results per problem).

    `y` has a row for each problem, so that problems that share one each get their own noise.
    """

    y: Tensor
    mean: Tensor
    epsilon: Tensor
    deltas: Tensor
    batch: torch.Size

    def slopes(self, cotangent: Tensor) -> Tensor:
        """The Δ of ⟨cotangent, result⟩, as (samples, N, 1)."""
        return (self.deltas * cotangent.reshape(*self.deltas.shape[1:])).sum(-1, keepdim=True)


class Smoothed:
    """What `smoothed` returns."""

    def __init__(self, fn: Solver, noise: Noise, variance_reduction: str, dims: int | None) -> None:
        self._fn, self._noise, self._variance_reduction = fn, noise, variance_reduction
        self.output_dims = dims

    def __call__(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        y, dtype = promote("y", y)
        samples = self.sample(y, self.bind(y, args, kwargs))
        definition = partial(self.definition, samples)
        if samples.mean.requires_grad:
            return definition(samples.y).to(dtype)
        found = samples.mean.detach(), partial(self.pull_back, samples)
        return cast(fused(samples.y, found, definition), dtype)

    def definition(self, samples: Samples, y: Tensor) -> Tensor:
        """The samples' mean, with derivatives of every order by `y`."""
        _, mean, epsilon, deltas, _ = samples
        # Reweighting the samples by how likely they would be from a shifted y changes nothing at this y,
        # and has the right expectation at every other: so each of its derivatives is unbiased.
        shift = (self._noise.displacement(y) * self._noise.inverse_scale(y)).reshape(epsilon.shape[1:])
        reweighting = self._noise.log_ratio(epsilon, shift).expm1() / len(epsilon)
        return mean + (reweighting.unsqueeze(-1) * deltas).sum(0).view(mean.shape)

    def pull_back(self, samples: Samples, cotangent: Tensor) -> Tensor:
        terms = samples.slopes(cotangent) / self._noise.samples * self._noise.score(samples.epsilon)
        return terms.sum(0).view_as(samples.y) * self._noise.inverse_scale(samples.y)

    def derivatives(
        self, y: Tensor, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor, SampledHessians] | None:
        """Each problem's loss and gradient, and their weighted Hessians' sum, for `NewtonLoss`."""
        y, dtype = promote("y", y)
        if (solver := self.bind(y, args, kwargs)).is_shared:
            return None
        samples = self.sample(y, solver)
        if samples.mean.requires_grad or samples.mean.shape != samples.batch:
            return None
        return cast(samples.mean, dtype), *self.estimate(samples, samples.deltas)

    def estimate(
        self, samples: Samples, deltas: Tensor, *, is_squared: bool = False
    ) -> tuple[Tensor, SampledHessians]:
        """The gradient and Hessians of a scalar whose Δ is `deltas`, of shape (samples, N, 1).

        For a squared error of the samples' mean, whose Jacobian is J, each Hessian gains 2JᵀJ.
        """
        y, epsilon, count = samples.y, samples.epsilon, self._noise.samples
        inverse_scale = self._noise.inverse_scale(y)
        inverse_scale = inverse_scale.reshape(epsilon.shape[1:]) if inverse_scale.dim() else inverse_scale
        score, deltas = self._noise.score(epsilon) * inverse_scale, deltas / count
        terms = deltas * score
        gradient = terms.sum(0)

        def factors() -> Factors:
            left = terms
            if is_squared:
                rows, left = (2**0.5 * samples.deltas).transpose(0, 1), terms.transpose(0, 1).clone()
                overlaps = rows.new_zeros(len(rows), count, count).baddbmm_(rows, rows.mT)
                left = left.baddbmm_(overlaps / count**2, score.transpose(0, 1)).transpose(0, 1)
            diagonal = (deltas * self._noise.score_slope(epsilon)).sum(0) * inverse_scale * -inverse_scale
            extra = self._noise.displacement_curvature(y.reshape(gradient.shape), gradient)
            return left, score, diagonal if extra is None else diagonal + extra

        return gradient.view_as(y), SampledHessians(factors)

    def bind(self, y: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundSolver:
        return BoundSolver(self._fn, y, args, kwargs)

    def sample(self, y: Tensor, solver: BoundSolver) -> Samples:
        y = solver.unshared(y)
        fixed, count = y.detach(), self._noise.samples
        epsilon = self._noise.draw(fixed)
        inputs = self._noise.perturb(fixed, epsilon)[0]
        has_baseline = self._variance_reduction in ("baseline", "antithetic")
        solved = solver.solve(torch.cat([inputs, fixed[None]]) if has_baseline else inputs, self.output_dims)
        batch = y.shape[: y.dim() - problem_dims(y, solved)]
        deltas = solved.outputs[:count]
        mean = deltas.mean(0)
        if has_baseline:
            deltas = deltas - solved.outputs[count]
        elif self._variance_reduction == "leave_one_out":
            deltas = leave_one_out(deltas)
        return Samples(y, mean, by_problem(epsilon, batch), by_problem(deltas, batch), batch)

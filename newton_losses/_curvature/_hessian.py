"""The mean Hessian of the batch: C = (1/N) Σ Hᵢ."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._damping import noise_damping, spike_bound, trusted_share
from .._scalars import TINY, Scalar, read
from ._mean_hessian import MeanHessian
from ._problem import Problem, Solution

# Eigenvalues below this share of the typical one are rounding error in a direction with no curvature.
_FLAT = 1e-6


def hessian(problem: Problem) -> Solution:
    if problem.damping is None:
        return _automatic(problem)
    damping, size = problem.damping, problem.gradients.shape[1]
    resolution = size**0.5 * torch.finfo(problem.dtype).eps

    def gains(eigenvalues: Tensor) -> Tensor:
        shifted = (eigenvalues.abs() if problem.indefinite == "abs" else eigenvalues) + damping
        rounding = 0 if damping else resolution * shifted.abs().amax(-1, keepdim=True)
        return torch.where(shifted.abs() > rounding, 1 / shifted, 1.0)  # singular: keep the gradient

    curvature = MeanHessian(problem, torch.ones_like(problem.squares))
    directions, eigenvalues = curvature.apply(gains, problem.gradients)
    return Solution(directions, damping, lambda: eigenvalues, problem.state)


def _automatic(problem: Problem) -> Solution:
    gradients, bound = problem.gradients, spike_bound(problem.state)
    if (problem.total <= bound) is True:
        weights = torch.ones_like(problem.squares)
    else:
        weights = bound / problem.squares.clamp(min=bound)
        gradients = gradients * weights.unsqueeze(1)
    curvature = MeanHessian(problem, weights)

    sketch = curvature.sketch()
    norm = read(torch.linalg.vector_norm(sketch))
    relative_damping, state = noise_damping(problem.state, sketch.flatten() / (norm + TINY))
    # Outputs with no curvature, such as padding, must not dilute the typical eigenvalue.
    typical = norm / (read(sketch.any(0).sum(dtype=torch.float64)) + TINY) ** 0.5
    damping = relative_damping * typical

    gains = _unit_gains(problem, typical, damping)
    directions, eigenvalues = curvature.apply(gains, gradients, well_damped=(relative_damping >= 1) is True)
    correction = read(problem.group.sum(torch.dist(directions, gradients).square()))
    share, state = trusted_share(state, correction / sum(problem.counts))
    if (share < 1) is not False:
        directions = torch.lerp(gradients, directions, share)
    return Solution(directions, damping, lambda: eigenvalues, state)


def _unit_gains(problem: Problem, typical: Scalar, damping: Scalar) -> Callable[[Tensor], Tensor]:
    """1/(c + λ), scaled to 1 at the typical eigenvalue. A flat direction keeps its gradient too."""

    def gains(eigenvalues: Tensor) -> Tensor:
        sizes = eigenvalues.abs()
        shifted = (sizes if problem.indefinite == "abs" else eigenvalues) + damping
        return torch.div(typical + damping, shifted).masked_fill_(sizes <= _FLAT * typical, 1.0)

    return gains

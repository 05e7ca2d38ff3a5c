"""The eigenvalues of a running Hessian's preconditioner."""

import math

import torch
from torch import Tensor

from .._core.precision import to_float64
from .._scalars import TINY, magnitude
from ._basis import Basis
from ._measurement import MOST_VARIATION, PARTS
from ._noise import noise_curvature
from ._problem import Problem

# Relative to the typical curvature.
LEAST_CURVATURE = 1e-9
_FLAT = 1e-14
# Newton's own power of 1 magnifies the errors of the estimate, and trained worse.
_POWER = 0.75
# Gains within this factor of each other are not worth a product on every step.
_LEAST_CONTRAST = 3.0


def choose_gains(problem: Problem, basis: Basis, mean: Tensor, variance: Tensor, scale: float) -> Tensor:
    """(c/c̄)^−¾ for each curvature c, after moving it as near to the typical c̄ as the evidence allows.

    `mean` and `variance` describe the samples' curvatures along the basis, in units of `scale`.
    """
    sizes, ones = mean.abs(), torch.ones_like(mean)
    curved = sizes > _FLAT
    if not curved.any():
        return ones
    slopes, outputs, targets = _mean_squares(problem, basis, mean, scale)

    # Four parts give a rough variance, so no direction is trusted more than the median one.
    variation = (variance / sizes.square()).masked_fill_(~curved, math.nan)
    doubt = (1 + variation.clamp(min=variation.nanmedian())).square()
    # A quadratic falls by g²/2c. If that exceeds the loss, as for |y| + 1e-4·y², the true c is larger.
    most = (sizes * doubt).clamp(min=slopes / (2 * magnitude(problem.loss) / scale + TINY))
    typical = sizes[curved].mean()
    estimates = typical.clamp(sizes / doubt, most) / typical
    above_rounding = slopes > (4 * torch.finfo(problem.rows.dtype).eps) ** 2 * slopes.mean()
    # A variation near the batch's size means that one sample, or rounding error, makes up the whole mean.
    steady = variation < min(MOST_VARIATION, max(sum(problem.counts), PARTS) / 2)
    known = curved & above_rounding & steady
    gains = torch.where(known, estimates.clamp(min=LEAST_CURVATURE) ** -_POWER, ones)

    noisy = sizes <= noise_curvature(sizes, targets / sizes, variance / sizes * outputs)
    gains = torch.where(curved & noisy, gains.min(), gains)
    return gains if gains.max() > _LEAST_CONTRAST * gains.min() else ones


def _mean_squares(problem: Problem, basis: Basis, curvatures: Tensor, scale: float) -> Tensor:
    """Along each vector of the basis, the batch's mean squares of g, of y, and of cy − g."""
    assert problem.outputs is not None
    gradients = basis.analyse(problem.gradients().div_(scale))
    outputs = basis.analyse(to_float64(problem.outputs.reshape(gradients.shape)).nan_to_num(0.0, 0.0, 0.0))
    sums = [x.square().sum(0) for x in (gradients, outputs, outputs * curvatures - gradients)]
    return problem.group.sum(torch.stack(sums)) / sum(problem.counts)

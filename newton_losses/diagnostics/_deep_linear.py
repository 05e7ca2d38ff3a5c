"""Gradient descent on ½‖W_L ⋯ W₁ − M‖² beyond the edge of stability (Ghosh, Kwon et al., 2025)."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.arguments import check_count, check_positive


class Orbit(NamedTuple):
    """The two values that each layer's singular value takes in turn, and whether descent settles on them."""

    low: float
    high: float
    attracts: bool


def deep_linear_spectrum(singular_values: Tensor | Sequence[float], depth: int) -> Tensor:
    """The Hessian's eigenvalues at the balanced minimum.

    They are λᵢⱼ = Σₗ σᵢ^(2(L−1−l)/L) σⱼ^(2l/L), with l from 0 to L − 1.

    Args:
        singular_values: All n singular values of the n×n target M, zeros included.
        depth: The number of layers, L.

    Returns:
        An n×n float64 matrix; the Hessian's other eigenvalues are zero. Its diagonal holds each mode's own
            curvature L σᵢ^(2−2/L), whose largest is the sharpness. The rest belong to rotations.

    Examples:
        >>> deep_linear_spectrum([10.0, 4.0], depth=2).tolist()
        [[20.0, 14.0], [14.0, 8.0]]
    """
    check_count("depth", depth, 2)
    sigma = torch.as_tensor(singular_values, dtype=torch.float64)
    if sigma.ndim != 1 or not (sigma.isfinite() & (sigma >= 0)).all():
        raise ValueError(f"singular_values must be a list of finite numbers, none negative; got {sigma}")
    powers = sigma.unsqueeze(-1) ** (2 * torch.arange(depth).to(sigma) / depth)
    return powers @ powers.flip(-1).T


def oscillating_modes(
    singular_values: Tensor | Sequence[float], depth: int, lr: float
) -> list[tuple[int, int]]:
    """The pairs i ≤ j whose eigenvalue in `deep_linear_spectrum` exceeds 2/lr.

    (i, i) says that mode i oscillates, on `two_step_orbit`. A pair with i < j says that the rotation between
    two modes is unstable too. That breaks the orbit, unless M and the layers are exactly diagonal.

    Examples:
        >>> oscillating_modes([10.0, 4.0], depth=2, lr=0.11), oscillating_modes([10.0, 4.0], depth=2, lr=0.15)
        ([(0, 0)], [(0, 0), (0, 1)])
    """
    check_positive("lr", float(lr))
    unstable = deep_linear_spectrum(singular_values, depth) > 2 / lr
    return [(i, j) for i, j in unstable.triu().nonzero().tolist()]


def two_step_orbit(singular_value: float, depth: int, lr: float) -> Orbit:
    """The cycle of one balanced mode under ρ ← ρz, where z = 1 + lr (σ − ρ^L) ρ^(L−2).

    The cycle solves ρ^L (1 + z^(2L−1)) = σ (1 + z^(L−1)). Below the edge of stability both of its values are
    the minimum σ^(1/L). Once lr times the mode's curvature passes about 2.5, it stops attracting.

    Examples:
        >>> orbit = two_step_orbit(10.0, depth=2, lr=0.11)
        >>> round(orbit.low, 6), round(orbit.high, 6), orbit.attracts
        (2.575838, 3.529301, True)
    """
    from scipy.optimize import brentq  # a third of a second to import, and needed only here

    check_count("depth", depth, 2)
    check_positive("singular_value", float(singular_value))
    check_positive("lr", float(lr))
    minimum = float(singular_value) ** (1 / depth)
    rate = float(lr) * minimum ** (2 * depth - 2)  # in units of the minimum, σ is 1 and this is the step

    def growth(rho: float) -> float:
        return 1 + rate * (1 - rho**depth) * rho ** (depth - 2)

    def slope(rho: float) -> float:
        return 1 + rate * rho ** (depth - 2) * (depth - 1 - (2 * depth - 1) * rho**depth)

    def residual(rho: float) -> float:  # the cycle's equation, with its root at the minimum divided out
        z = growth(rho)
        series = sum(z**k for k in range(depth))
        return rate * rho ** (depth - 2) * z ** (depth - 1) * series - 1 - z ** (2 * depth - 1)

    if residual(1.0) <= 0:
        return Orbit(minimum, minimum, True)
    low = brentq(residual, 0.0, 1.0, xtol=1e-15)
    high = low * growth(low)
    return Orbit(low * minimum, high * minimum, abs(slope(low) * slope(high)) < 1)


def balancing_gap(weights: Iterable[Tensor]) -> Tensor:
    """The largest ‖Wₗ₊₁ᵀWₗ₊₁ − WₗWₗᵀ‖ (Frobenius) over neighbouring layers.

    Gradient flow conserves it. Gradient descent leaves it stalled below the edge of stability, and drives it
    to zero in every mode beyond the edge.

    Args:
        weights: Two or more matrices (..., outputs, inputs), in the order in which they act on the input.

    Examples:
        >>> balancing_gap([torch.tensor([[1.5]]), torch.tensor([[2.25]])])
        tensor(2.8125)
    """
    pairs = list(itertools.pairwise(weights))
    if not pairs or any(min(a.ndim, b.ndim) < 2 or a.shape[-2] != b.shape[-1] for a, b in pairs):
        raise ValueError("weights must be two or more matrices, each with a row for each column of the next")
    return torch.stack([torch.linalg.matrix_norm(b.mT @ b - a @ a.mT) for a, b in pairs]).amax(0)

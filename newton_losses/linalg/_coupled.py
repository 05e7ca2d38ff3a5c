"""The coupled Newton-Schulz and Halley iterations, optionally with a derivative carried along.

From Y = A and Z = I, each step forms T from ZY and sets Y ← YT, Z ← TZ, so that Y → A^½ and Z → A^−½.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.precision import product

Weights = tuple[float, float, float]  # T = (I + cZY)⁻¹(aI + bZY)

PUBLISHED_WEIGHTS: dict[str, Weights] = {"halley": (3.0, 1.0, 3.0), "newton_schulz": (1.5, -0.5, 0.0)}
_LOWEST_AIM = 0.03  # a bolder Halley step inverts a matrix too ill-conditioned for float32
# Rounding error in a dense tangent grows as the cube of the factor by which the steps can multiply Z.
_LARGEST_DENSE_GAIN = 30


def _invert(A: Tensor) -> Tensor:
    """By LU, since Cholesky's method would miss the asymmetry that rounding leaves, and lose three digits."""
    if A.is_cpu and A.shape[-1] > 100:  # MKL fails on a batch this large after any `torch.set_num_threads`
        return torch.stack([torch.linalg.inv_ex(matrix.mT).inverse.mT for matrix in A])
    return torch.linalg.inv_ex(A.mT).inverse.mT


class Dense(NamedTuple):
    """A batch of matrices, and their derivative in one direction if it is wanted."""

    value: Tensor
    tangent: Tensor | None

    def times(self, other: "Dense") -> "Dense":
        if self.tangent is None or other.tangent is None:
            return Dense(product(self.value, other.value), None)
        tangent = product(self.tangent, other.value) + product(self.value, other.tangent)
        return Dense(product(self.value, other.value), tangent)

    def affine(self, offset: float, factor: float) -> "Dense":
        diagonal = self.value.new_full(self.value.shape[-1:], offset).diag()
        value = diagonal.add(self.value, alpha=factor)
        return Dense(value, None if self.tangent is None else self.tangent * factor)

    def step(self, a: float, b: float, c: float) -> "Dense":
        if c == 0:
            return self.affine(a, b)
        inverse = _invert(self.affine(1 / c, 1.0).value)
        tangent = None if self.tangent is None else -product(inverse, self.tangent, inverse)
        return Dense(inverse, tangent).affine(b / c, (a - b / c) / c)


class Diagonal(NamedTuple):
    """`Dense` in the eigenbasis: the values are diagonals (batch, n, 1), and every product is entrywise."""

    value: Tensor
    tangent: Tensor

    def times(self, other: "Diagonal") -> "Diagonal":
        return Diagonal(
            self.value * other.value, (self.tangent * other.value.mT).addcmul_(self.value, other.tangent)
        )

    def step(self, a: float, b: float, c: float) -> "Diagonal":
        inverse = 1 / (1 + c * self.value)
        return Diagonal(
            (a + b * self.value) * inverse, (self.tangent * inverse.mT).mul_((b - a * c) * inverse)
        )


def run[Iterate: (Dense, Diagonal)](y: Iterate, weights: list[Weights], inverse: bool) -> Iterate:
    """Z if `inverse`, else Y, after a step for each of `weights`. Products with Z = I are skipped."""
    z = t = y.step(*weights[0])
    for k, step in enumerate(weights[1:]):
        y, z = y.times(t), t.times(z) if k else z
        t = z.times(y).step(*step)
    if not inverse:
        return y.times(t)
    return t.times(z) if len(weights) > 1 else z


def has_dense_gradient(weights: list[Weights]) -> bool:
    """Whether a dense tangent keeps its digits through these steps."""
    return math.prod(a for a, _, _ in weights) <= _LARGEST_DENSE_GAIN


def converging_weights(method: str, condition: float, tolerance: float, eps: float) -> list[Weights]:
    """The steps that take every eigenvalue of ZY from [1/condition, 1] to a root within `tolerance` of 1."""
    low, tolerance = min(max(1 / condition, eps / 2) ** 0.5, 0.5), max(tolerance, 4 * eps)
    weights: list[Weights] = []
    while not weights or 1 - low > tolerance:
        if method == "halley":  # the optimal weights of Nakatsukasa, Bai and Gygi
            aim = max(low, _LOWEST_AIM)
            gamma = (4 * (1 - aim**2) / aim**4) ** (1 / 3)
            root = math.sqrt(1 + gamma)
            a = root + math.sqrt(2 - gamma + 2 * (2 - aim**2) / (aim**2 * root))
            b = (a - 1) ** 2 / 4
            c = a + b - 1
        else:  # stretch the spectrum until its top lands level with its bottom, but never near zero
            stretch = min(math.sqrt(3 / (1 + low + low**2)), 1.6)
            a, b, c = 1.5 * stretch, -0.5 * stretch**3, 0.0
        weights.append((a, b, c))
        low *= (a + b * low**2) / (1 + c * low**2)
    return weights

"""Hessians estimated from samples, which have low rank apart from their diagonal."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor

# Each Hᵢ is the symmetric part of Σₛ left[s, i] right[s, i]ᵀ, plus a diagonal[i] if there is one.
Factors = tuple[Tensor, Tensor, Tensor | None]


class SampledHessians:
    """Σ wᵢHᵢ and its products, for `NewtonLoss`. The factors are computed only if it asks."""

    def __init__(self, find_factors: Callable[[], Factors]) -> None:
        self._find_factors = find_factors

    @cached_property
    def _factors(self) -> Factors:
        left, right, diagonal = self._find_factors()
        return left.contiguous(), right.contiguous(), diagonal

    def __call__(self, weights: Tensor) -> Tensor:
        left, right, diagonal = self._factors
        if weights.is_cpu and 2 * len(chosen := weights.nonzero().squeeze(1)) <= len(weights):
            left, right, weights = left[:, chosen], right[:, chosen], weights[chosen]
            diagonal = None if diagonal is None else diagonal[chosen]
        half = _product(left.flatten(0, 1).T, (right * (weights.unsqueeze(1) / 2)).flatten(0, 1))
        total = half + half.T
        if diagonal is not None:
            total.diagonal().add_(_product(weights[None], diagonal)[0])
        return total

    def multiply(self, weights: Tensor, vectors: Tensor) -> Tensor:
        left, right, diagonal = self._factors
        halves, left, right = weights.repeat(len(left)) / 2, left.flatten(0, 1), right.flatten(0, 1)
        total = _product(_product(vectors, left.T) * halves, right)
        total.addmm_(_product(vectors, right.T) * halves, left)
        return total if diagonal is None else total.addcmul_(vectors, _product(weights[None], diagonal))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Autocast leaves a product in place alone."""
    return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0)

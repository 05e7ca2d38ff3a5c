"""A batch's Hessians as the curvatures use them, whether autograd or the loss supplies them."""

from typing import Protocol

import torch
from torch import Tensor

from ._core.precision import cast_like, to_float64
from ._protocol import HessianProducts, HessianSum


class Hessians(Protocol):
    """Each row of `weights` (k, N) asks for one Σ wᵢHᵢ. Results are float64, and finite.

    Attributes:
        matrix_free: Whether `products` can be used.
    """

    matrix_free: bool

    def sums(self, weights: Tensor) -> Tensor:
        """The matrices, (k, m, m)."""

    def products(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """`vectors` (j, m) times each matrix, (k, j, m)."""


class FusedHessians:
    """The `Hessians` that a `FusedLoss` offered, along with these `gradients`."""

    def __init__(self, offer: HessianSum, gradients: Tensor) -> None:
        self._offer, self._like = (
            offer,
            gradients.new_empty(0, dtype=torch.promote_types(gradients.dtype, torch.float32)),
        )
        self.matrix_free = isinstance(offer, HessianProducts)

    def sums(self, weights: Tensor) -> Tensor:
        return _finite([self._offer(row) for row in cast_like(weights, self._like)])

    def products(self, weights: Tensor, vectors: Tensor) -> Tensor:
        offer: HessianProducts = self._offer  # type: ignore[assignment]
        return _finite(
            [offer.multiply(row, cast_like(vectors, self._like)) for row in cast_like(weights, self._like)]
        )


def _finite(results: list[Tensor]) -> Tensor:
    return to_float64(torch.stack(results).nan_to_num_(0.0, 0.0, 0.0))  # as for |x|^1.5 at 0

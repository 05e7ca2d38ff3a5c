"""A batch's Hessians as the curvatures use them, whether autograd or the loss supplies them."""

from typing import Protocol

import torch
from torch import Tensor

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
    """The `Hessians` that a `FusedLoss` offered, with derivatives of `dtype`."""

    def __init__(self, offer: HessianSum, dtype: torch.dtype) -> None:
        self._offer, self._dtype = offer, torch.promote_types(dtype, torch.float32)
        self.matrix_free = isinstance(offer, HessianProducts)

    def sums(self, weights: Tensor) -> Tensor:
        return _finite([self._offer(row) for row in weights.to(self._dtype)])

    def products(self, weights: Tensor, vectors: Tensor) -> Tensor:
        offer: HessianProducts = self._offer  # type: ignore[assignment]
        return _finite([offer.multiply(row, vectors.to(self._dtype)) for row in weights.to(self._dtype)])


def _finite(results: list[Tensor]) -> Tensor:
    return torch.stack(results).nan_to_num_(0.0, 0.0, 0.0).double()  # |x|^1.5 has no finite Hessian at 0

"""The mean Hessian over all processes: a matrix when it is small, and its products when it is not."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..linalg._krylov import expand_by_products
from ..linalg._solve import expand
from ._problem import Problem

Gains = Callable[[Tensor], Tensor]

DENSE_LIMIT = 1024

# Each row needs several products of its own, so a large batch is served sooner by the matrix's m.
_DENSE_PER_ROW = 8
_KRYLOV_STEPS = 32
_KRYLOV_TOLERANCE = 1e-4
_NOISY_TOLERANCE = 1e-2  # automatic damping is large only if C itself varies by three times as much
_PROBES = 8

# From these sizes on, a well-damped solve is quicker in float32, and then by Lanczos's method.
_SINGLE_PRECISION_SIZE = 64
_KRYLOV_SIZE, _KRYLOV_SIZE_PER_ROW = 128, 3


class MeanHessian:
    """C = (1/N) Σ wᵢHᵢ."""

    def __init__(self, problem: Problem, weights: Tensor) -> None:
        self._problem, self._weights = problem, weights.to(torch.promote_types(problem.dtype, torch.float32))
        self._count, self._size = sum(problem.counts), problem.gradients.shape[1]
        self._is_large = self._size > max(DENSE_LIMIT, _DENSE_PER_ROW * self._count)
        self._is_wide = self._size >= _KRYLOV_SIZE + _KRYLOV_SIZE_PER_ROW * self._count

    def _own_products(self, vectors: Tensor) -> Tensor:
        hessian, weights = self._problem.hessian, self._weights
        if hessian is None or not weights.shape[0]:
            return torch.zeros_like(vectors)
        if hasattr(hessian, "multiply"):
            return hessian.multiply(weights, vectors.to(weights.dtype)).double()
        return vectors @ self._own_sum

    @cached_property
    def _own_sum(self) -> Tensor:
        hessian, weights = self._problem.hessian, self._weights
        if hessian is None or not weights.shape[0]:
            return weights.new_zeros(self._size, self._size, dtype=torch.float64)
        total = hessian(weights).nan_to_num(0.0, 0.0, 0.0).double()  # |x|^1.5 has no finite Hessian at 0
        return (total + total.T).mul_(0.5)

    @cached_property
    def _matrix(self) -> Tensor:
        return self._problem.group.sum(self._own_sum) / self._count

    def _multiply(self, vectors: Tensor) -> Tensor:
        return self._problem.group.sum(self._own_products(vectors)) / self._count

    def sketch(self) -> Tensor:
        """C, or else C times fixed random vectors, scaled to have its Frobenius norm on average."""
        if not self._is_wide:
            return self._matrix
        signs = torch.randint(2, (_PROBES, self._size), generator=torch.Generator().manual_seed(0))
        return self._multiply((2 * signs - 1).to(self._problem.gradients)) / _PROBES**0.5

    def apply(self, gains: Gains, rows: Tensor, *, well_damped: bool = False) -> tuple[Tensor, Tensor]:
        """The rows f(C) gᵢ, and C's eigenvalues or the Ritz values met on the way.

        `well_damped` promises that f varies little, so that a cheaper route loses nothing.
        """
        if not (self._is_large or (well_damped and self._is_wide)):
            single = (
                well_damped and self._size >= _SINGLE_PRECISION_SIZE and self._weights.dtype != torch.float64
            )
            expansion = expand(self._matrix, rows, single_precision=single)
            return expansion.scaled(gains(expansion.eigenvalues)), expansion.eigenvalues
        group, counts = self._problem.group, self._problem.counts
        everyone = torch.cat(group.gather(rows, counts))
        tolerance = _NOISY_TOLERANCE if well_damped else _KRYLOV_TOLERANCE
        expansion = expand_by_products(
            self._multiply, everyone, gains, steps=_KRYLOV_STEPS, tolerance=tolerance
        )
        directions = expansion.scaled(gains(expansion.eigenvalues)).split(counts)[group.rank]
        return directions, expansion.eigenvalues[expansion.coefficients != 0]

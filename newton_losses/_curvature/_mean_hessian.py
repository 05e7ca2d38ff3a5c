"""The mean Hessian over all processes: a matrix when it is small, and its products when it is not."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._autograd import AutogradHessian
from ..linalg._krylov import expand_by_products
from ..linalg._solve import expand
from ._problem import Problem

Gains = Callable[[Tensor], Tensor]

DENSE_LIMIT = 1024

# Each row needs several products of its own, so a large batch is served sooner by the matrix's m.
_DENSE_PER_ROW = 8
_KRYLOV_STEPS = 32
_KRYLOV_TOLERANCE = 1e-4
_PROBES = 4

# From these sizes on, a well-damped solve is quicker in float32, and then by Lanczos's method.
_SINGLE_PRECISION_SIZE = 64
_KRYLOV_SIZE = 320


class MeanHessian:
    """C = (1/N) Σ wᵢHᵢ."""

    def __init__(self, problem: Problem, weights: Tensor) -> None:
        self._problem, self._weights = problem, weights
        self._count, self._size = sum(problem.counts), problem.gradients.shape[1]
        self._matrix: Tensor | None = None
        large = self._size > max(DENSE_LIMIT, _DENSE_PER_ROW * self._count)
        if not (large and isinstance(problem.hessian, AutogradHessian)):
            if problem.hessian is None or not weights.shape[0]:
                total = weights.new_zeros(self._size, self._size)
            else:  # |x|^1.5 at 0 has a gradient but no finite Hessian
                total = problem.hessian(weights).nan_to_num(0.0, 0.0, 0.0).double()
            total = problem.group.sum(total)
            self._matrix = (total + total.T).mul_(0.5 / self._count)

    def _multiply(self, vectors: Tensor) -> Tensor:
        if self._matrix is not None:
            return vectors @ self._matrix
        hessian = self._problem.hessian
        assert isinstance(hessian, AutogradHessian)
        return self._problem.group.sum(hessian.multiply(self._weights, vectors)) / self._count

    def sketch(self) -> Tensor:
        """C, or else C times fixed random vectors, scaled to have its Frobenius norm on average."""
        if self._matrix is not None:
            return self._matrix
        signs = torch.randint(2, (_PROBES, self._size), generator=torch.Generator().manual_seed(0))
        return self._multiply((2 * signs - 1).to(self._weights)) / _PROBES**0.5

    def apply(self, gains: Gains, rows: Tensor, *, well_damped: bool = False) -> tuple[Tensor, Tensor]:
        """The rows f(C) gᵢ, and C's eigenvalues or the Ritz values met on the way.

        `well_damped` promises that f varies little, so that a cheaper route loses nothing.
        """
        matrix, group, counts = self._matrix, self._problem.group, self._problem.counts
        if matrix is not None and not (well_damped and self._size >= max(_KRYLOV_SIZE, 4 * self._count)):
            single = well_damped and self._size >= _SINGLE_PRECISION_SIZE and self._problem.epsilon > 1e-8
            expansion = expand(matrix, rows, single_precision=single)
            return expansion.scaled(gains(expansion.eigenvalues)), expansion.eigenvalues
        everyone = torch.cat(group.gather(rows, counts))
        expansion = expand_by_products(
            self._multiply, everyone, gains, steps=_KRYLOV_STEPS, tolerance=_KRYLOV_TOLERANCE
        )
        directions = expansion.scaled(gains(expansion.eigenvalues)).split(counts)[group.rank]
        return directions, expansion.eigenvalues[expansion.coefficients != 0]

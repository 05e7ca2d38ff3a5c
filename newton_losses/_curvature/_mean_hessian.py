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


class DenseHessian:
    """`sketch` is the matrix itself."""

    def __init__(self, problem: Problem, weights: Tensor) -> None:
        size = problem.gradients.shape[1]
        if problem.hessian is None or not len(weights):
            total = weights.new_zeros(size, size)
        else:  # |x|^1.5 at 0 has a gradient but no finite Hessian
            total = problem.hessian(weights).double().nan_to_num(0.0, 0.0, 0.0)
        total = problem.group.sum(total)
        self.sketch = (total + total.T).mul_(0.5 / sum(problem.counts))

    def apply(self, gains: Gains, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows f(C) gᵢ, and C's eigenvalues."""
        expansion = expand(self.sketch, rows)
        return expansion.scaled(gains(expansion.eigenvalues)), expansion.eigenvalues


class MatrixFreeHessian:
    """Multiplies by C through Hessian-vector products."""

    def __init__(self, problem: Problem, weights: Tensor, hessian: AutogradHessian) -> None:
        self._problem, self._hessian = problem, hessian
        self._weights = weights / sum(problem.counts)

    def _multiply(self, vectors: Tensor) -> Tensor:
        return self._problem.group.sum(self._hessian.multiply(self._weights, vectors).double())

    @property
    def sketch(self) -> Tensor:
        """C times fixed random vectors, scaled to have C's Frobenius norm on average."""
        rows = self._problem.gradients
        signs = torch.randint(2, (_PROBES, rows.shape[1]), generator=torch.Generator().manual_seed(0))
        return self._multiply((2 * signs - 1).to(rows)) / _PROBES**0.5

    def apply(self, gains: Gains, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows f(C) gᵢ, and the Ritz values met on the way."""
        group, counts = self._problem.group, self._problem.counts
        everyone = torch.cat(group.gather(rows, counts))
        expansion = expand_by_products(
            self._multiply, everyone, gains, steps=_KRYLOV_STEPS, tolerance=_KRYLOV_TOLERANCE
        )
        directions = expansion.scaled(gains(expansion.eigenvalues)).split(counts)[group.rank]
        return directions, expansion.eigenvalues[expansion.coefficients != 0]


def mean_hessian(problem: Problem, weights: Tensor) -> DenseHessian | MatrixFreeHessian:
    """(1/N) Σ wᵢHᵢ."""
    limit = max(DENSE_LIMIT, _DENSE_PER_ROW * sum(problem.counts))
    if problem.gradients.shape[1] > limit and isinstance(problem.hessian, AutogradHessian):
        return MatrixFreeHessian(problem, weights, problem.hessian)
    return DenseHessian(problem, weights)

"""The mean Hessian of the batch, C = (1/N) Σ Hᵢ: a matrix when it is small, and its products when not."""

import torch
from torch import Tensor

from ..linalg._cholesky import damped_cholesky
from ..linalg._krylov import expand_by_products
from ..linalg._solve import expand
from ._problem import Problem, Solution

_DENSE_LIMIT = 1024
# Each row needs several products of its own, so a large batch is served sooner by the matrix's m.
_DENSE_PER_ROW = 8
_KRYLOV_STEPS = 32
_KRYLOV_TOLERANCE = 1e-4


def hessian(problem: Problem, damping: float, indefinite: str) -> Solution:
    assert problem.hessians is not None
    gradients, hessians, group = problem.gradients(), problem.hessians(), problem.group
    count, size = sum(problem.counts), gradients.shape[1]
    weights = gradients.new_ones(1, len(gradients))
    resolution = size**0.5 * torch.finfo(problem.rows.dtype).eps

    def gains(eigenvalues: Tensor) -> Tensor:
        shifted = (eigenvalues.abs() if indefinite == "abs" else eigenvalues) + damping
        rounding = 0 if damping else resolution * shifted.abs().amax(-1, keepdim=True)
        return torch.where(shifted.abs() > rounding, 1 / shifted, 1.0)  # singular: keep the gradient

    def own_matrix() -> Tensor:
        total = hessians.sums(weights)[0]
        return (total + total.T).mul_(0.5)

    if size <= max(_DENSE_LIMIT, _DENSE_PER_ROW * count):
        mean = group.sum(own_matrix()).div_(count)
        factor = _damped_factor(mean, damping, indefinite, problem.rows.dtype)
        if factor is not None:
            directions = torch.cholesky_solve(gradients.T, factor).T
            return Solution(directions, damping, lambda: torch.linalg.eigvalsh(mean))
        dense = expand(mean, gradients)
        return Solution(dense.scaled(gains(dense.eigenvalues)), damping, lambda: dense.eigenvalues)

    matrix = None if hessians.matrix_free else own_matrix()

    def multiply(vectors: Tensor) -> Tensor:
        own = hessians.products(weights, vectors)[0] if matrix is None else vectors @ matrix
        return group.sum(own) / count

    everyone = torch.cat(group.gather(gradients, problem.counts))
    ritz = expand_by_products(multiply, everyone, gains, steps=_KRYLOV_STEPS, tolerance=_KRYLOV_TOLERANCE)
    directions = ritz.scaled(gains(ritz.eigenvalues)).split(problem.counts)[group.rank]
    eigenvalues = ritz.eigenvalues[ritz.coefficients != 0]
    return Solution(directions, damping, lambda: eigenvalues)


def _damped_factor(matrix: Tensor, damping: float, indefinite: str, dtype: torch.dtype) -> Tensor | None:
    """The Cholesky factor of C + λI, if it gives the directions that C's eigenvectors would.

    A convex loss's C is singular as often as not, and rounding leaves it eigenvalues just below zero. Their
    sign is of no account while they are within rounding error of λ.
    """
    if not damping or not matrix.is_cpu:  # asking whether it succeeded would stall a device
        return None
    rounding = len(matrix) ** 0.5 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    if indefinite == "abs" and damped_cholesky(matrix, rounding * damping)[1]:
        return None
    factor, failed = damped_cholesky(matrix, damping)
    return None if failed else factor

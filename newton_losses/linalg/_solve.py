"""The wrapper's solves: with a damped Gram matrix, and in a symmetric matrix's eigenvectors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._cholesky import damped_cholesky

# Up to this condition number a float64 Cholesky factor keeps at least nine digits of the answer.
_CHOLESKY_CONDITION = 1e6


def solve_gram(rows: Tensor, damping: float | Tensor, trace: float | Tensor) -> Tensor:
    """Return G (GᵀG + damping·I)⁻¹ for float64 `rows` G, where `trace` is that of GᵀG.

    The system has the size of G's shorter side. Nothing here waits for a device.
    """
    if rows.shape[0] < rows.shape[1]:  # Woodbury: G (GᵀG + λI)⁻¹ = (GGᵀ + λI)⁻¹ G
        return solve_gram(rows.T, damping, trace).T
    if isinstance(damping, float):
        if damping == 0:
            return torch.linalg.pinv(rows).T
        if isinstance(trace, float) and trace <= _CHOLESKY_CONDITION * damping:
            factor, _ = damped_cholesky(rows.T @ rows, damping)
            return rows @ torch.cholesky_inverse(factor)
    # GᵀG would round away every row that a spike dwarfs. With [G; √λ I] = [Q₁; Q₂] R the answer is Q₁Q₂ᵀ/√λ,
    # and Householder's method is accurate row by row once the largest rows come first.
    count, size = rows.shape
    root = damping**0.5
    stacked = torch.cat([rows, root * torch.eye(size, dtype=rows.dtype, device=rows.device)])
    order = torch.linalg.vector_norm(stacked, dim=1).argsort(descending=True)
    stacked = stacked[order]
    basis = torch.linalg.qr(stacked).Q
    del stacked
    basis = basis[order.argsort()]
    return basis[:count] @ (basis[count:].T / root)


class Expansion(NamedTuple):
    """Rows bᵢ written in the eigenvectors of a symmetric C, so that f(C) bᵢ is one product for any f.

    The eigenpairs are shared by all rows, or each row has its own Ritz pairs within its Krylov basis.
    """

    eigenvalues: Tensor
    coefficients: Tensor
    eigenvectors: Tensor
    krylov_basis: Tensor | None = None

    def scaled(self, gains: Tensor) -> Tensor:
        """The rows f(C) bᵢ, given f at the eigenvalues."""
        weighted = self.coefficients * gains
        if self.krylov_basis is None:
            return weighted @ self.eigenvectors.T
        return (weighted.unsqueeze(1) @ self.eigenvectors.mT @ self.krylov_basis).squeeze(1)


def expand(matrix: Tensor, rows: Tensor) -> Expansion:
    """Expand `rows` in the eigenvectors of the symmetric `matrix`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return Expansion(eigenvalues, rows @ eigenvectors, eigenvectors)

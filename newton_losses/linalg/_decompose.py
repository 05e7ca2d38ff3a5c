"""The one checked eigendecomposition, without a gradient."""

import torch
from torch import Tensor

from .._core.operators import define_operator
from ._symmetric import indefinite_error, resolution, singular_error, symmetric_part, symmetrised, underflow

_LARGEST_IN_LANES = 256


def _solve(batch: Tensor, vectors: bool) -> tuple[Tensor, Tensor]:
    count, n, _ = batch.shape
    if batch.is_cpu and count >= 4 and n <= min(20 * count, _LARGEST_IN_LANES):
        from ._simd_eigh import solve  # importing this package must not load Numba

        return solve(batch, vectors)
    if not vectors:
        return torch.linalg.eigvalsh(batch), batch.new_empty(count, n, 0)
    values, columns = torch.linalg.eigh(batch.mT)  # LAPACK reads and writes by columns
    return values, columns.mT.contiguous()


def _shapes(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor]:
    return A.new_empty(A.shape[:-1]), A.new_empty(A.shape if vectors else (*A.shape[:-1], 0))


def _decompose(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues, and eigenvectors as rows (of length zero unless `vectors`).

    `require` is what `A` must be, up to `slack`: "symmetric", "semidefinite" or "definite".
    """
    A = symmetrised(A, slack)
    n = A.shape[-1]
    values, rows = _solve(A.reshape(-1, n, n), vectors)
    values, rows = values.view(A.shape[:-1]), rows.view(*A.shape[:-1], rows.shape[-1])
    if require != "symmetric" and (values[..., 0] < -slack * values[..., -1] - underflow(A)).any():
        raise indefinite_error()
    if require == "definite" and (values[..., :1] <= resolution(values)).any():
        raise singular_error(A.dtype)
    return values, rows


decompose = define_operator("decompose", _decompose, _shapes, batched=1)


def assemble(values: Tensor, vectors: Tensor) -> Tensor:
    """V diag(values) Vᵀ."""
    return (vectors * values.unsqueeze(-2)) @ vectors.mT


def weigh_in_basis(vectors: Tensor, weights: Tensor, G: Tensor) -> Tensor:
    """The symmetric part of V (weights ∘ VᵀGV) Vᵀ: the gradient of a matrix function."""
    return symmetric_part(vectors @ (vectors.mT @ G @ vectors).mul_(weights) @ vectors.mT)


def reciprocal_above(x: Tensor, floor: Tensor | float) -> Tensor:
    """1/x where |x| exceeds `floor`, and zero, with a zero derivative, elsewhere."""
    return x.masked_fill(x.abs() <= floor, torch.inf).reciprocal()

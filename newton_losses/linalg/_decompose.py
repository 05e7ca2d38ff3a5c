"""The one checked eigendecomposition, without a gradient."""

import torch
from torch import Tensor

from .._core.operators import define_operator
from .._core.precision import cast_like, product, to_float64
from .._core.torch_private import is_concrete
from ._kernels import with_kernel
from ._symmetric import (
    indefinite_error,
    is_graded,
    resolution,
    singular_error,
    symmetric_part,
    symmetrised,
    underflow,
)
from ._torch_eigh import in_rows, is_quicker_on_host


def _solve_graded(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In float64, so that an eigenvalue is as exact as the float32 entries that it depends on."""
    exact = to_float64(batch)
    values, rows, exact_floors = _decompose(exact, 1.0, "symmetric", True)
    entrywise = 4 * torch.finfo(batch.dtype).eps * (rows.abs() @ exact.abs()).mul_(rows.abs()).sum(-1)
    floors = cast_like(entrywise.maximum(exact_floors), batch)
    values = cast_like(values, batch)
    return values, cast_like(rows, batch), floors.clamp(max=resolution(values)).clamp(min=underflow(batch))


def _shapes(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows = A.new_empty(A.shape if vectors else (*A.shape[:-1], 0))
    return A.new_empty(A.shape[:-1]), rows, A.new_empty(A.shape[:-1])


@with_kernel("decompose")
def _decompose(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Ascending eigenvalues; eigenvectors as rows (of length zero unless `vectors`); and their floors.

    An eigenvalue's floor is the size of its rounding error. `require` is what `A` must be, up to `slack`:
    "symmetric", "semidefinite" or "definite".
    """
    if is_quicker_on_host(A):
        values, rows, floors = (x.to(A.device) for x in _decompose(A.detach().cpu(), slack, require, vectors))
        return values, rows, floors
    A = symmetrised(A, slack)
    n, shape = A.shape[-1], A.shape[:-1]
    batch = A.reshape(-1, n, n)
    if is_graded(batch.diagonal(dim1=1, dim2=2)):
        values, rows, floors = _solve_graded(batch)
        rows = rows if vectors else rows.new_empty(len(rows), n, 0)
    else:
        values, rows = in_rows(batch, vectors)
        floors = resolution(values).expand_as(values).contiguous()
    if require != "symmetric" and (values[:, 0] < -slack * values[:, -1] - underflow(A)).any():
        raise indefinite_error()
    if require == "definite" and (values <= floors).any():
        raise singular_error(A.dtype)
    return values.view(shape), rows.view(*shape, rows.shape[-1]), floors.view(shape)


_operator = define_operator("decompose", _decompose, _shapes, batched=1)


def decompose(A: Tensor, slack: float, require: str, vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    return (_decompose if is_concrete(A) else _operator)(A, slack, require, vectors)


@with_kernel("bases")
def assemble(values: Tensor, vectors: Tensor) -> Tensor:
    """V diag(values) Vᵀ."""
    return product(vectors * values.unsqueeze(-2), vectors.mT)


@with_kernel("bases")
def weigh_in_basis(vectors: Tensor, weights: Tensor, G: Tensor) -> Tensor:
    """The symmetric part of V (weights ∘ VᵀGV) Vᵀ: the gradient of a matrix function."""
    return symmetric_part(product(vectors, product(vectors.mT, G, vectors).mul_(weights), vectors.mT))


def reciprocal_above(x: Tensor, floor: Tensor | float) -> Tensor:
    """1/x where |x| exceeds `floor`, and zero, with a zero derivative, elsewhere."""
    return x.masked_fill(x.abs() <= floor, torch.inf).reciprocal()

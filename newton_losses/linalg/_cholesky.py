"""Solves with positive definite matrices, by Cholesky's method."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_nonnegative, promote
from .._core.autograd import Function
from .._core.eager import apply
from .._core.precision import cast_like, product, to_float64, without_autocast
from ._kernels import with_kernel
from ._symmetric import slack, square, symmetric_part, symmetrised, with_ridge


def damped_cholesky(A: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """The factor of A + damping·I, and where that is not positive definite."""
    return torch.linalg.cholesky_ex(with_ridge(A, damping).mT)  # LAPACK reads by columns


@with_kernel("cholesky")
def _factorise(A: Tensor, slack: float, damping: float) -> Tensor:
    """The float64 factor of A + damping·I. It checks `A` wherever values can be read."""
    checkable = not A.is_meta and not torch.compiler.is_compiling()
    matrix = symmetrised(A, slack) if checkable else symmetric_part(A)
    factor, failures = damped_cholesky(to_float64(matrix), damping)
    if checkable and failures.any():
        raise ValueError(f"A + {damping}·I is not positive definite; raise the damping")
    return factor


@with_kernel("cholesky")
def _substitute(factor: Tensor, B: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(factor, to_float64(B), upper=False)
    return cast_like(torch.linalg.solve_triangular(factor.mT, halfway, upper=True), B)


@with_kernel("cholesky")
def _matrix_gradient(A: Tensor, H: Tensor, X: Tensor) -> Tensor:
    """The symmetric part of −HXᵀ."""
    with without_autocast(A):
        left, right = torch.cat([H, X], -1) / -2, torch.cat([X, H], -1)
        return product(cast_like(left, A), cast_like(right, A).mT)


class _Solve(Function):
    """A⁻¹B from the factor. Its derivatives are solves too, so the factorisation is never differentiated."""

    saves = ("A", "factor", "output")

    @staticmethod
    def forward(A: Tensor, B: Tensor, factor: Tensor) -> Tensor:
        return _substitute(factor, B)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        A, factor, X = ctx.saved_tensors
        H = _Solve.apply(A, grads[0], factor) if torch.is_grad_enabled() else _substitute(factor, grads[0])
        return _matrix_gradient(A, H, X) if ctx.needs_input_grad[0] else None, H, None


def solve_spd(A: Tensor, b: Tensor, *, damping: float = 0.0) -> Tensor:
    """Solve (A + damping·I) x = b by Cholesky's method, in float64 whatever the input's dtype.

    Args:
        A: Symmetric matrices, (..., m, m), positive definite once damped.
        b: Vectors, (m,) or (..., m) with the leading axes of `A`; otherwise matrices, (..., m, k).
        damping: A non-negative number added to the diagonal.

    Returns:
        x, differentiable in `A` and `b`.

    Examples:
        >>> solve_spd(torch.tensor([[1.0, 0.0], [0.0, 3.0]]), torch.tensor([2.0, 2.0]), damping=1.0)
        tensor([1.0000, 0.5000])
    """
    check_nonnegative("damping", damping)
    (A, dtype), (b, b_dtype) = square(A), promote("b", b)
    is_vector = b.ndim == 1 or b.shape == A.shape[:-1]
    columns = b.unsqueeze(-1) if is_vector else b
    if columns.ndim < 2 or columns.shape[-2] != A.shape[-1]:
        raise ValueError(f"b of shape {tuple(b.shape)} does not fit A of shape {tuple(A.shape)}")
    factor = _factorise(A.detach(), slack(A, dtype), damping)
    columns = columns if A.dtype == b.dtype else to_float64(columns)
    x = apply(_Solve, A, columns, factor).to(torch.promote_types(dtype, b_dtype)).to(A.device)
    return x.squeeze(-1) if is_vector else x

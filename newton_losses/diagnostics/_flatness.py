"""How nearly equal a semidefinite matrix's eigenvalues are."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Function
from .._core.eager import apply
from ..linalg._decompose import decompose
from ..linalg._kernels import with_kernel
from ..linalg._symmetric import slack, square, symmetric_part


@with_kernel("flatness")
def _log_flatness(values: Tensor, floors: Tensor) -> Tensor:
    mean = values.mean(-1, keepdim=True)
    excess = (values - mean) / mean
    logs = torch.where(excess < -0.5, (values / mean).log(), excess.log1p())
    # The excesses sum to zero. Subtracting them leaves terms of one sign, so nothing cancels.
    return (logs - excess).masked_fill_(values <= floors, -torch.inf).mean(-1)


class _LogFlatness(Function):
    """log det A / n − log(tr A / n). Its gradient needs no eigenvectors, so ties cannot disturb it."""

    saves = ("A", "output")

    @staticmethod
    def forward(A: Tensor, slack: float) -> Tensor:
        values, _, floors = decompose(A, slack, "semidefinite", False)
        return _log_flatness(values, floors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        A, output = ctx.saved_tensors
        n = A.shape[-1]
        eye = torch.eye(n, dtype=A.dtype, device=A.device)
        A = torch.where(output.isfinite()[..., None, None], symmetric_part(A), eye)
        trace = A.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        inverse = torch.cholesky_solve(eye, torch.linalg.cholesky_ex(A).L)
        return grads[0][..., None, None] * (inverse / n - eye / trace), None


def spectral_flatness(A: Tensor) -> Tensor:
    """The geometric mean of the eigenvalues over their arithmetic mean.

    It is 1 for a multiple of the identity, and 0 for a matrix that is singular to its dtype's precision.

    Args:
        A: Symmetric positive semidefinite matrices, (..., n, n).

    Returns:
        The flatness, (...).

    Examples:
        >>> spectral_flatness(torch.diag(torch.tensor([1.0, 4.0])))
        tensor(0.8000)
    """
    A, dtype = square(A)
    return apply(_LogFlatness, A, slack(A, dtype)).exp().to(dtype)


def spectral_anisotropy(A: Tensor) -> Tensor:
    """1 − `spectral_flatness(A)`, accurate even where the flatness rounds to 1.

    Examples:
        >>> spectral_anisotropy(torch.diag(torch.tensor([9999.0, 10001.0], dtype=torch.float64))).float()
        tensor(5.0000e-09)
    """
    A, dtype = square(A)
    return (0 - apply(_LogFlatness, A, slack(A, dtype)).expm1()).to(dtype)  # negation would give −0

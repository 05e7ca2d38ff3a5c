"""What counts as a symmetric or semidefinite matrix, and the precision in which to work on one."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import promote


def square(A: Tensor) -> tuple[Tensor, torch.dtype]:
    """`promote`, for a batch of square matrices."""
    A, dtype = promote("A", A)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2] or A.shape[-1] == 0:
        raise ValueError(f"A must be square, of shape (..., n, n) with n ≥ 1; got {tuple(A.shape)}")
    return A, dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def slack(dtype: torch.dtype) -> float:
    """The relative asymmetry or negativity that rounding can explain in input of this dtype."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def underflow(x: Tensor) -> float:
    """The size below which a matrix counts as zero, because its small entries have lost their digits."""
    return 256 * torch.finfo(x.dtype).tiny


def resolution(values: Tensor) -> Tensor:
    """The size, shaped (..., 1), below which a computed eigenvalue or a gap between two is rounding error."""
    factor = (3 + math.sqrt(values.shape[-1]) / 2) * torch.finfo(values.dtype).eps
    return (factor * values.detach().abs().amax(-1, keepdim=True)).clamp_min(underflow(values))


def with_ridge(A: Tensor, ridge: float) -> Tensor:
    return A.add(torch.eye(A.shape[-1], dtype=A.dtype, device=A.device), alpha=ridge) if ridge else A


def symmetric_part(A: Tensor) -> Tensor:
    return (A + A.mT).mul_(0.5)


def symmetrised(A: Tensor, slack: float) -> Tensor:
    """Return the symmetric part of `A`, which must be finite and symmetric up to `slack`."""
    skew = A - A.mT  # NaN or infinite wherever A is
    worst = skew.detach().amax((-2, -1))
    if not worst.any():
        return A
    # The diagonal gives a bound that spares a pass over A.
    if not (worst <= slack * A.diagonal(dim1=-2, dim2=-1).amax(-1)).all():
        if not A.isfinite().all():
            raise ValueError("the matrix is not finite: it holds NaN or infinity")
        if (worst > slack * A.abs().amax((-2, -1)) + underflow(A)).any():
            raise ValueError(
                f"the matrix is not symmetric: it differs from its transpose by up to {worst.max():.3g}. "
                "If its symmetric part is meant, pass (A + A.mT) / 2"
            )
    return skew.mul_(-0.5).add_(A)


def indefinite_error() -> ValueError:
    return ValueError("the matrix is indefinite: it has a negative eigenvalue that rounding cannot explain")


def singular_error(dtype: torch.dtype) -> ValueError:
    return ValueError(f"the matrix is singular in {dtype}, so it has no inverse root. Pass a positive ridge")

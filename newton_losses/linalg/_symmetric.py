"""What counts as a symmetric or semidefinite matrix, and the precision in which to work on one."""

import math

import torch
from torch import Tensor

from .._core.arguments import promote
from .._core.precision import products_are_rounded

# A diagonal that spans more than this factor leaves float32 too few digits for the small eigenvalues.
GRADED = 1e3


def square(A: Tensor) -> tuple[Tensor, torch.dtype]:
    """`promote`, for a batch of square matrices."""
    A, dtype = promote("A", A)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2] or A.shape[-1] == 0:
        raise ValueError(f"A must be square, of shape (..., n, n) with n ≥ 1; got {tuple(A.shape)}")
    return A, dtype


def slack(A: Tensor, dtype: torch.dtype) -> float:
    """The relative asymmetry or negativity that rounding can explain in `A`, which came as this dtype."""
    from_tf32 = dtype == torch.float32 and products_are_rounded(A.device.type)
    return max(1e-4, 4 * torch.finfo(torch.float16 if from_tf32 else dtype).eps)


def is_graded(diagonals: Tensor) -> bool:
    """Whether some float32 matrix has rows of very different scales, as channels in different units give."""
    if diagonals.dtype != torch.float32:
        return False
    least, most = diagonals.aminmax(dim=-1)
    return bool(((most > GRADED * least) & (least >= 0)).any())


def rounding(x: Tensor) -> float:
    """The relative error to expect in a decomposition of the size and dtype of `x`."""
    return (3 + math.sqrt(x.shape[-1]) / 2) * torch.finfo(x.dtype).eps


def underflow(x: Tensor) -> float:
    """The size below which a matrix counts as zero, because its small entries have lost their digits."""
    return 256 * torch.finfo(x.dtype).tiny


def resolution(values: Tensor) -> Tensor:
    """The size, shaped (..., 1), below which a computed eigenvalue or a gap between two is rounding error."""
    return (rounding(values) * values.detach().abs().amax(-1, keepdim=True)).clamp_min(underflow(values))


def tie_bounds(values: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """For a matrix that came as `dtype`: by how many floors rounding can part a tie, and the relative size
    up to which the torque on such a pair is rounding error."""
    coarseness = torch.finfo(dtype).eps / torch.finfo(values.dtype).eps
    error = rounding(values) * coarseness
    return coarseness / error**0.5, 4 * error


def with_ridge(A: Tensor, ridge: float) -> Tensor:
    return A.add(torch.eye(A.shape[-1], dtype=A.dtype, device=A.device), alpha=ridge) if ridge else A


def symmetric_part(A: Tensor) -> Tensor:
    return (A + A.mT) * 0.5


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

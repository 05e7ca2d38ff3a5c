"""The square root and inverse square root of symmetric semidefinite matrices."""

from torch import Tensor

from .._core.arguments import check_choice, check_count, check_nonnegative
from .._core.eager import apply
from .._core.precision import without_autocast
from ._coupled import PUBLISHED_WEIGHTS
from ._decompose import assemble
from ._eigh import BACKWARDS, Eigh
from ._iterative_root import iterative_root
from ._spectral_root import SpectralRoot, scalar_roots
from ._symmetric import slack, square, with_ridge

METHODS = ("eigh", *PUBLISHED_WEIGHTS)


def check_root_options(method: str, steps: int | None, backward: str, tolerance: float | None = None) -> None:
    check_choice("method", method, METHODS)
    check_choice("backward", backward, BACKWARDS)
    if method == "eigh" and (steps is not None or tolerance is not None):
        raise ValueError("steps and tolerance apply to the methods 'halley' and 'newton_schulz', not 'eigh'")
    if method != "eigh" and backward != "exact":
        raise ValueError(f"backward={backward!r} applies to the method 'eigh', not {method!r}")
    if steps is not None:
        check_count("steps", steps)
    if tolerance is not None and (steps is not None or not 0 < tolerance < 1):
        raise ValueError(f"tolerance must lie between 0 and 1, and excludes steps; got {tolerance!r}")


def _root(
    A: Tensor,
    inverse: bool,
    method: str,
    steps: int | None,
    tolerance: float | None,
    ridge: float,
    backward: str,
) -> Tensor:
    check_root_options(method, steps, backward, tolerance)
    check_nonnegative("ridge", ridge)
    A, dtype = square(A)
    A = with_ridge(A, ridge)
    require = "definite" if inverse and not ridge else "semidefinite"
    with without_autocast(A):
        if method != "eigh":
            root = iterative_root(A, slack(A, dtype), require, inverse, method, steps, tolerance or 0.0)
        elif backward == "exact":
            root = apply(SpectralRoot, A, slack(A, dtype), require, inverse)[0]
        else:
            values, vectors, floors = apply(Eigh, A, slack(A, dtype), require, (backward, dtype))
            root = assemble(scalar_roots(values, floors.detach(), inverse), vectors)
    return root.to(dtype)


def sqrtm(
    A: Tensor,
    *,
    method: str = "eigh",
    steps: int | None = None,
    tolerance: float | None = None,
    ridge: float = 0.0,
    backward: str = "exact",
) -> Tensor:
    """The symmetric square root of A + ridge·I.

    With s = √λ, the gradient is V (VᵀGV / (sᵢ + sⱼ)) Vᵀ, which is exact when eigenvalues tie. Under
    `"eigh"`, an eigenvalue lost in rounding counts as zero and a pair of zeros adds nothing to the gradient.
    The iterations add to a singular matrix the least ridge that keeps them stable.

    Args:
        A: Symmetric positive semidefinite matrices, (..., n, n). Half precision computes in float32.
        method: `"eigh"`, `"halley"` (Gu et al., 2025; weights by Nakatsukasa et al., 2010) or
            `"newton_schulz"`. Up to 8 Newton-Schulz steps may be left to autograd. Otherwise memory does
            not grow with the steps, and the backward pass may decompose `A`.
        steps: Run this many unweighted steps from A / tr A, as published, converged or not. The gradient is
            that of the truncated iteration. By default, weighted steps run until `tolerance` is met.
        tolerance: The relative error allowed in each eigenvalue's root; by default, the dtype's precision.
        ridge: Added to the diagonal.
        backward: For `"eigh"`, an approximate gradient in place of the exact one; see `eigh`.

    Raises:
        ValueError: If `A` is not square, not finite, clearly asymmetric or clearly indefinite.

    Examples:
        >>> import torch
        >>> sqrtm(torch.tensor([[5.0, 4.0], [4.0, 5.0]], dtype=torch.float16)).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """
    return _root(A, False, method, steps, tolerance, ridge, backward)


def inv_sqrtm(
    A: Tensor,
    *,
    method: str = "eigh",
    steps: int | None = None,
    tolerance: float | None = None,
    ridge: float = 0.0,
    backward: str = "exact",
) -> Tensor:
    """The symmetric inverse square root of A + ridge·I, with the shapes and options of `sqrtm`.

    With a positive ridge, however small, eigenvalues are kept above the level of their rounding error.

    Raises:
        ValueError: As `sqrtm` does, and if `A` is singular and `ridge` is zero.

    Examples:
        >>> import torch
        >>> inv_sqrtm(torch.diag(torch.tensor([0.0, 12.0])), ridge=4.0).diagonal().tolist()
        [0.5, 0.25]
    """
    return _root(A, True, method, steps, tolerance, ridge, backward)

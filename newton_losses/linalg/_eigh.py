"""The symmetric eigendecomposition, with a choice of gradients that stay finite at ties."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import check_choice
from .._core.autograd import Function
from .._core.eager import apply
from .._core.precision import product, without_autocast
from ._decompose import assemble, decompose, reciprocal_above, weigh_in_basis
from ._kernels import with_kernel
from ._symmetric import slack, square, symmetric_part, tie_bounds


class Eigendecomposition(NamedTuple):
    """Ascending eigenvalues (..., n), and the eigenvectors in the columns of (..., n, n)."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _gaps(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _gap_floors(floors: Tensor) -> Tensor:
    return floors.unsqueeze(-2).maximum(floors.unsqueeze(-1))


def _exact(values: Tensor, floors: Tensor) -> Tensor:
    return reciprocal_above(_gaps(values), _gap_floors(floors))


def _pade(values: Tensor, floors: Tensor) -> Tensor:
    upper = reciprocal_above(_gaps(values).maximum(_gap_floors(floors)), 0.0).triu(1)
    return upper - upper.mT


def _series(values: Tensor, floors: Tensor, terms: int) -> Tensor:
    """(1 + r + … + r^(terms − 1)) / λⱼ with r = λᵢ/λⱼ for i < j, and zero elsewhere."""
    eps = torch.finfo(values.dtype).eps
    values = values.maximum(floors)
    inverse = reciprocal_above(values, 0.0).unsqueeze(-2)
    shortfall = (_gaps(values) * inverse).clamp(eps * eps, 1 - eps)  # 1 − r
    return (torch.expm1(terms * torch.log1p(-shortfall)) / -shortfall * inverse).triu(1)


def _power_iteration(values: Tensor, floors: Tensor) -> Tensor:
    return _series(values, floors, 19) - _series(values, floors, 18).mT


def _taylor(values: Tensor, floors: Tensor) -> Tensor:
    upper = _series(values, floors, 101)
    return upper - upper.mT


# Each maps the eigenvalues and their floors to the matrix that stands for 1/(λⱼ − λᵢ).
BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exact": _exact,
    "power_iteration": _power_iteration,
    "taylor": _taylor,
    "pade": _pade,
}
_SERIES = ("power_iteration", "taylor")


def _ignored_ties(values: Tensor, floors: Tensor, overlaps: Tensor, dtype: torch.dtype) -> Tensor:
    """The close pairs of eigenvectors that the loss is indifferent to rotating into each other.

    Rounding can part a tie by many floors, and the rounding error of such a pair's torque over that gap is as
    large as the true gradient. No bound on the gap alone tells this from eigenvalues that are merely close.
    """
    reach, noise = tie_bounds(values, dtype)
    close = _gaps(values).abs() <= _gap_floors(floors) * reach
    sizes = _gap_floors(torch.linalg.vector_norm(overlaps, dim=-2))
    return close & ((overlaps - overlaps.mT).abs() <= noise * sizes)


@with_kernel("bases")
def _eigh_gradient(
    values: Tensor,
    vectors: Tensor,
    floors: Tensor,
    value_grads: Tensor | None,
    vector_grads: Tensor | None,
    backward: str,
    dtype: torch.dtype,
) -> Tensor | None:
    with without_autocast(values):
        inner = None if value_grads is None else value_grads.diag_embed()
        if vector_grads is not None:
            # Symmetrising first cancels the large, opposite terms of close eigenvalues before they mix.
            overlaps = product(vectors.mT, vector_grads)
            rotation = symmetric_part(BACKWARDS[backward](values, floors.detach()) * overlaps)
            if backward not in _SERIES:
                rotation = rotation.masked_fill(_ignored_ties(values, floors, overlaps, dtype), 0)
            inner = rotation if inner is None else inner + rotation
        return None if inner is None else symmetric_part(product(vectors, inner, vectors.mT))


class Eigh(Function):
    """Returns eigenvalues, eigenvectors and floors. The options are `backward` and A's own dtype."""

    saves = ("output",)
    materialize_grads = False

    @staticmethod
    def forward(
        A: Tensor, slack: float, require: str, options: tuple[str, torch.dtype]
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, rows, floors = decompose(A, slack, require, True)
        return values, rows.mT.contiguous(), floors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _eigh_gradient(*ctx.saved_tensors, *grads[:2], *ctx.options), None, None, None


def eigh(A: Tensor, *, backward: str = "exact") -> Eigendecomposition:
    """`torch.linalg.eigh` with a gradient that stays finite when eigenvalues tie.

    The gradient is the symmetric part of V (F ∘ VᵀG_V + diag G_λ) Vᵀ. For a function of the whole matrix
    use `sqrtm` or `inv_sqrtm`: at a tie its gradient cannot be recovered from G_V and G_λ.

    Args:
        A: Symmetric matrices, (..., n, n).
        backward: The choice of F. `"exact"` is 1/(λⱼ − λᵢ), and zero within a tie, which is right for any
            loss on whole eigenspaces. `"power_iteration"` (19 iterations; Wang et al., 2019) and `"taylor"`
            (degree 100; Song et al., 2021) cut that term's geometric series short; they are bounded but
            biased, and need a semidefinite `A`. `"pade"` (also Song et al.) is the exact term, with gaps
            below the eigenvalues' rounding error raised to it.

    Returns:
        Ascending eigenvalues (..., n), and the eigenvectors in the columns of (..., n, n).

    Raises:
        ValueError: If `A` is not square, not finite or clearly asymmetric.

    Examples:
        >>> A = torch.diag(torch.tensor([1.0, 1.0, 3.0])).requires_grad_()
        >>> eigh(A).eigenvectors[:, -1].sum().square().backward()
        >>> A.grad[2].tolist()
        [0.5, 0.5, 0.0]
    """
    check_choice("backward", backward, BACKWARDS)
    A, dtype = square(A)
    values, vectors, _ = _eigh(A, dtype, backward)
    return Eigendecomposition(values.to(dtype), vectors.to(dtype))


def _eigh(A: Tensor, dtype: torch.dtype, backward: str) -> tuple[Tensor, Tensor, Tensor]:
    return apply(
        Eigh, A, slack(A, dtype), "semidefinite" if backward in _SERIES else "symmetric", (backward, dtype)
    )


class _Projector(Function):
    """Differentiates only across the cut, so close eigenvalues on one side of it cost no accuracy."""

    saves = ("values", "vectors", "floors", "kept")

    @staticmethod
    def forward(A: Tensor, values: Tensor, vectors: Tensor, floors: Tensor, kept: Tensor) -> Tensor:
        return assemble(kept, vectors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values, vectors, floors, kept = ctx.saved_tensors
        with without_autocast(values):
            return (
                weigh_in_basis(vectors, _gaps(kept) * _exact(values, floors), grads[0]),
                None,
                None,
                None,
                None,
            )


def top_projector(A: Tensor, rank: int | float, backward: str) -> Tensor:
    """The projector on the top `rank` eigenvectors, or on the fewest that hold that fraction of the trace."""
    values, vectors, floors = _eigh(A, A.dtype, backward)
    if isinstance(rank, float):
        left_out = values.detach().cumsum(-1)
        kept = left_out > (1 - rank) * left_out[..., -1:]
    else:
        kept = torch.arange(A.shape[-1], 0, -1, device=A.device) <= rank
    if backward == "exact":
        return apply(_Projector, A, values, vectors, floors.detach(), kept.to(A.dtype).expand_as(values))
    return assemble(kept, vectors)

"""The symmetric eigendecomposition, with a choice of gradients that stay finite at ties."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import check_choice
from .._core.autograd import Function
from ._decompose import assemble, decompose, reciprocal_above, weigh_in_basis
from ._symmetric import resolution, slack, square, symmetric_part, without_autocast


class Eigendecomposition(NamedTuple):
    """Ascending eigenvalues (..., n), and the eigenvectors in the columns of (..., n, n)."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _gaps(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _exact(values: Tensor) -> Tensor:
    return reciprocal_above(_gaps(values), resolution(values).unsqueeze(-1))


def _pade(values: Tensor) -> Tensor:
    upper = reciprocal_above(_gaps(values).maximum(resolution(values).unsqueeze(-1)), 0.0).triu(1)
    return upper - upper.mT


def _series(values: Tensor, terms: int) -> Tensor:
    """(1 + r + … + r^(terms − 1)) / λⱼ with r = λᵢ/λⱼ for i < j, and zero elsewhere."""
    eps = torch.finfo(values.dtype).eps
    values = values.maximum(resolution(values))
    inverse = reciprocal_above(values, 0.0).unsqueeze(-2)
    shortfall = (_gaps(values) * inverse).clamp(eps * eps, 1 - eps)  # 1 − r
    return (torch.expm1(terms * torch.log1p(-shortfall)) / -shortfall * inverse).triu(1)


def _power_iteration(values: Tensor) -> Tensor:
    return _series(values, 19) - _series(values, 18).mT


def _taylor(values: Tensor) -> Tensor:
    upper = _series(values, 101)
    return upper - upper.mT


# Each maps the eigenvalues to the matrix that stands for 1/(λⱼ − λᵢ).
BACKWARDS: dict[str, Callable[[Tensor], Tensor]] = {
    "exact": _exact,
    "power_iteration": _power_iteration,
    "taylor": _taylor,
    "pade": _pade,
}


class Eigh(Function):
    saves = ("output",)
    materialize_grads = False

    @staticmethod
    def forward(A: Tensor, slack: float, require: str, backward: str) -> tuple[Tensor, Tensor]:
        values, rows = decompose(A, slack, require, True)
        return values, rows.mT.contiguous()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        values, vectors = ctx.saved_tensors
        with without_autocast(values):
            inner = None if grads[0] is None else grads[0].diag_embed()
            if grads[1] is not None:
                # Symmetrising first cancels the large, opposite terms of close eigenvalues before they mix.
                rotation = symmetric_part(BACKWARDS[ctx.options](values) * (vectors.mT @ grads[1]))
                inner = rotation if inner is None else inner + rotation
            return None if inner is None else symmetric_part(vectors @ inner @ vectors.mT), None, None, None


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
    require = "semidefinite" if backward in ("power_iteration", "taylor") else "symmetric"
    values, vectors = Eigh.apply(A, slack(dtype), require, backward)
    return Eigendecomposition(values.to(dtype), vectors.to(dtype))


class _Projector(Function):
    """Differentiates only across the cut, so close eigenvalues on one side of it cost no accuracy."""

    saves = ("values", "vectors", "kept")

    @staticmethod
    def forward(A: Tensor, values: Tensor, vectors: Tensor, kept: Tensor) -> Tensor:
        return assemble(kept, vectors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values, vectors, kept = ctx.saved_tensors
        with without_autocast(values):
            return weigh_in_basis(vectors, _gaps(kept) * _exact(values), grads[0]), None, None, None


def top_projector(A: Tensor, rank: int | float, backward: str) -> Tensor:
    """The projector on the top `rank` eigenvectors, or on the fewest that hold that fraction of the trace."""
    values, vectors = eigh(A, backward=backward)
    if isinstance(rank, float):
        left_out = values.detach().cumsum(-1)
        kept = left_out > (1 - rank) * left_out[..., -1:]
    else:
        kept = torch.arange(A.shape[-1], 0, -1, device=A.device) <= rank
    if backward == "exact":
        return _Projector.apply(A, values, vectors, kept.to(A.dtype))
    return assemble(kept, vectors)

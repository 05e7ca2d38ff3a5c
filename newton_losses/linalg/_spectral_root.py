"""Matrix roots from the eigendecomposition, with derivatives of every order that are exact at ties."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Function
from .._core.precision import product, without_autocast
from ._decompose import assemble, decompose, weigh_in_basis


def scalar_roots(values: Tensor, floors: Tensor, inverse: bool) -> Tensor:
    """Roots of eigenvalues. One lost in rounding counts as zero, or as the rounding level for an inverse."""
    if inverse:
        return values.maximum(floors).rsqrt()
    resolved = values > floors
    return values.where(resolved, 1.0).sqrt() * resolved


def _pair_weights(roots: Tensor) -> Tensor:
    # An infinite sum gives a pair of zeros the weight 0: the exact gradient among matrices of equal rank.
    return torch.threshold_(roots.unsqueeze(-1) + roots.unsqueeze(-2), 0, torch.inf).reciprocal_()


class _Lyapunov(Function):
    """The symmetric X with RX + XR = sym(G), where R has the given eigenvalues and eigenvectors."""

    saves = ("R", "roots", "vectors", "output")

    @staticmethod
    def forward(R: Tensor, G: Tensor, roots: Tensor, vectors: Tensor) -> Tensor:
        return weigh_in_basis(vectors, _pair_weights(roots), G)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        R, roots, vectors, X = ctx.saved_tensors
        with without_autocast(R):
            H = _Lyapunov.apply(R, grads[0], roots, vectors)
            return -(product(H, X) + product(X, H)), H, None, None


class SpectralRoot(Function):
    """Returns the root, then its eigenvalues and eigenvectors, which only the backward pass needs."""

    saves = ("output",)
    materialize_grads = False

    @staticmethod
    def forward(A: Tensor, slack: float, require: str, inverse: bool) -> tuple[Tensor, Tensor, Tensor]:
        values, rows, floors = decompose(A, slack, require, True)
        roots = scalar_roots(values, floors, inverse)
        return assemble(roots, rows.mT), roots, rows

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return None, None, None, None
        R, roots, rows = ctx.saved_tensors
        return root_gradient(grads[0], ctx.options, R, roots.detach(), rows.detach()), None, None, None


def root_gradient(G: Tensor, inverse: bool, R: Tensor, roots: Tensor, rows: Tensor) -> Tensor:
    """The gradient of ⟨G, R⟩, for a root R whose eigenvalues are `roots` and eigenvectors `rows`."""
    with without_autocast(R):
        if torch.is_grad_enabled():  # a higher derivative may follow
            grad = _Lyapunov.apply(R, G, roots, rows.mT)
            return -product(R, product(R, grad, R), R) if inverse else grad
        weights = _pair_weights(roots)
        if inverse:
            squares = roots.square()
            weights = weights.mul_(-squares.unsqueeze(-1)).mul_(squares.unsqueeze(-2))
        return weigh_in_basis(rows.mT, weights, G)

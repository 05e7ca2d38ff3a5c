"""Matrix roots by iteration, differentiated in constant memory.

A converged iteration has the true root's gradient. For a truncated one, the backward pass runs it again with
the incoming gradient as a tangent, since the derivative of a function of a symmetric matrix is self-adjoint.
"""

from typing import Any, cast

import torch
from torch import Tensor

from .._core.autograd import Function
from .._core.eager import apply
from .._core.operators import define_operator
from .._core.precision import cast_like, product, to_float64, without_autocast
from ._coupled import PUBLISHED_WEIGHTS, Dense, Diagonal, Weights, converging_weights, has_dense_gradient, run
from ._decompose import decompose
from ._kernels import is_on_host, is_small, with_kernel
from ._spectral_root import root_gradient, scalar_roots
from ._symmetric import (
    indefinite_error,
    is_graded,
    rounding,
    singular_error,
    symmetric_part,
    symmetrised,
    underflow,
)

_MOST_UNROLLED_STEPS = 8


def _by_trace(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A/t, the trace t, and whether `A` is other than zero, each with one batch axis. For zero, t is 1."""
    A = A.reshape(-1, *A.shape[-2:])
    trace = A.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]
    nonzero = trace > underflow(A)
    trace = trace.where(nonzero, 1.0)
    return A / trace, trace, nonzero


def _lift(unit: Tensor, nonzero: Tensor, slack: float, require: str) -> tuple[Tensor, Tensor]:
    """The ridge that lifts each matrix's spectrum clear of rounding error, and the factor that proves it.

    Both iterations blow up on an eigenvalue that rounding has made negative.
    """
    if not nonzero.all() and unit[~nonzero.flatten()].abs().max() > underflow(unit):
        raise indefinite_error()
    eye = torch.eye(unit.shape[-1], dtype=unit.dtype, device=unit.device)
    norm = torch.linalg.matrix_norm(unit, keepdim=True).clamp_min(1 / unit.shape[-1])
    margin = torch.finfo(unit.dtype).eps * norm
    ridge = torch.zeros_like(margin)
    while True:
        factor, failed = torch.linalg.cholesky_ex(torch.addcmul(unit, ridge - margin, eye))
        if not failed.any():
            break
        if (ridge > slack * norm)[failed > 0].any():
            raise indefinite_error()
        ridge = torch.where(failed[:, None, None] > 0, 2 * (ridge + margin), ridge)
    if require == "definite" and ridge.any():
        raise singular_error(unit.dtype)
    return ridge * eye, factor


@with_kernel("diagonal")
def _run_in_basis(values: Tensor, G: Tensor, weights: list[Weights], inverse: bool) -> tuple[Tensor, Tensor]:
    value, tangent = run(Diagonal(values.unsqueeze(-1), G), weights, inverse)
    return value.squeeze(-1), tangent


def _differentiate(start: Tensor, G: Tensor, weights: list[Weights], inverse: bool) -> tuple[Tensor, Tensor]:
    """The gradient of the iteration's inner product with `G`, and that inner product."""
    # Eigenvectors are not differentiable at ties, so a pass that autograd records stays dense.
    if has_dense_gradient(weights) or torch.is_grad_enabled():
        value, tangent = run(Dense(start, G), weights, inverse)
        return symmetric_part(cast(Tensor, tangent)), (value * G).sum((-2, -1))
    values, rows, floors = decompose(start, 1.0, "symmetric", True)
    G = product(rows, G, rows.mT)
    value, tangent = _run_in_basis(values.maximum(floors), G, weights, inverse)
    return symmetric_part(product(rows.mT, tangent, rows)), (value * G.diagonal(0, -2, -1)).sum(-1)


@with_kernel("iteration")
def _iterate(
    A: Tensor,
    G: Tensor | None,
    slack: float,
    require: str,
    inverse: bool,
    method: str,
    steps: int | None,
    tolerance: float,
) -> Tensor:
    """The root of `A`, or given `G` and `steps`, the gradient of the root's inner product with `G`."""
    shape, n = A.shape, A.shape[-1]
    if A.numel() == 0:
        return A.new_empty(shape)
    if steps is None and is_graded(diagonal := A.diagonal(dim1=-2, dim2=-1)):
        # In float64, with a ridge on each row that covers the rounding of its own float32 entries.
        if require == "definite":
            decompose(A, slack, require, False)
        lifted = to_float64(A) + to_float64(diagonal * rounding(A)).diag_embed()
        return cast_like(
            _iterate(lifted, None, slack, require, inverse, method, None, max(tolerance, 1e-8)), A
        )
    unit, scale, nonzero = _by_trace(symmetrised(A, slack))
    ridge, factor = _lift(unit.detach(), nonzero, slack, require)
    start = unit + ridge
    if steps is None:
        top = torch.linalg.matrix_norm(start.detach(), keepdim=True)
        start, scale = start / top, scale * top
        eye = torch.eye(n, dtype=A.dtype, device=A.device)
        inverse_trace = torch.linalg.solve_triangular(factor, eye, upper=False).square().sum((-2, -1))
        condition = float((inverse_trace * top.flatten()).max())
        weights = converging_weights(method, condition, tolerance, torch.finfo(A.dtype).eps)
    else:
        weights = [PUBLISHED_WEIGHTS[method]] * steps

    power = -0.5 if inverse else 0.5
    if G is None:
        root = run(Dense(start, None), weights, inverse).value
        return symmetric_part(root * (nonzero * scale**power)).reshape(shape)
    grad, overlap = _differentiate(start, symmetric_part(G).reshape(-1, n, n), weights, inverse)
    # Short of convergence, the result depends on the trace that scaled it.
    through_trace = power * overlap - (grad * unit).sum((-2, -1))
    grad = grad + through_trace[:, None].expand(-1, n).diag_embed()
    return (grad * (nonzero * scale ** (power - 1))).reshape(shape)


_iterate_operator = define_operator("iterate", _iterate, batched=2)


class _IteratedRoot(Function):
    """`_iterate`, whose arguments after the two tensors are `options`."""

    saves: tuple[str, ...] = ("A", "G")

    @staticmethod
    def forward(A: Tensor, G: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        with without_autocast(A):
            return _iterate_operator(A, G, *options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        A, G = ctx.saved_tensors
        if G is None:
            return _IteratedRoot.apply(A, grads[0], ctx.options), None, None
        with without_autocast(A):  # higher derivatives unroll the iteration
            pull_back = torch.func.vjp(lambda A, G: _iterate(symmetric_part(A), G, *ctx.options), A, G)[1]
            return *pull_back(grads[0]), None


class _ConvergedRoot(_IteratedRoot):
    saves = ("A", "output")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (A, R), (slack, _, inverse, *_) = ctx.saved_tensors, ctx.options
        values, rows, floors = decompose(A.detach(), slack, "symmetric", True)
        return root_gradient(grads[0], inverse, R, scalar_roots(values, floors, inverse), rows), None, None


def _find_ridge(A: Tensor, slack: float, require: str) -> Tensor:
    unit, _, nonzero = _by_trace(symmetrised(A, slack))
    return _lift(unit, nonzero, slack, require)[0].view(A.shape)


_checked_ridge = define_operator("checked_ridge", _find_ridge, batched=1)


def iterative_root(
    A: Tensor, slack: float, require: str, inverse: bool, method: str, steps: int | None, tolerance: float
) -> Tensor:
    has_kernel = is_on_host(A) and is_small(A)
    if steps is None or method == "halley" or steps > _MOST_UNROLLED_STEPS or has_kernel:
        function = _ConvergedRoot if steps is None else _IteratedRoot
        return apply(function, A, None, (slack, require, inverse, method, steps, tolerance))
    # In torch, a few Newton-Schulz steps are cheaper to store than to repeat.
    unit, trace, nonzero = _by_trace(symmetric_part(A))
    start = unit + _checked_ridge(A.detach(), slack, require).view(unit.shape)
    root = run(Dense(start, None), [PUBLISHED_WEIGHTS[method]] * steps, inverse).value
    return (root * (nonzero * trace ** (-0.5 if inverse else 0.5))).view(A.shape)

"""Matrix roots by coupled Newton-Schulz and Halley iterations, differentiated in constant memory.

From Y = A/t and Z = I, each step forms T from ZY and sets Y ← YT, Z ← TZ, so that Y → (A/t)^½ and
Z → (A/t)^−½. The derivative of a function of a symmetric matrix is self-adjoint. So the backward pass runs
the iteration again, carrying the incoming gradient along as a tangent, and no iterate is stored.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._decompose import symmetric_part
from ._operator import operator
from ._symmetric import indefinite_error, singular_error, symmetrised, without_autocast

Weights = tuple[float, float, float]  # T = (I + cZY)⁻¹(aI + bZY)

PUBLISHED_WEIGHTS: dict[str, Weights] = {"halley": (3.0, 1.0, 3.0), "newton_schulz": (1.5, -0.5, 0.0)}


def _invert(A: Tensor) -> Tensor:
    """By LU, since Cholesky's method would miss the asymmetry that rounding leaves, and lose three digits."""
    if A.is_cpu and A.shape[-1] > 100:  # MKL fails on a batch this large after any `torch.set_num_threads`
        return torch.stack([torch.linalg.inv_ex(matrix.mT).inverse.mT for matrix in A])
    return torch.linalg.inv_ex(A.mT).inverse.mT


class _Dual(NamedTuple):
    """A batch of matrices, and their derivative in one direction if it is wanted."""

    value: Tensor
    tangent: Tensor | None

    def times(self, other: "_Dual") -> "_Dual":
        if self.tangent is None or other.tangent is None:
            return _Dual(self.value @ other.value, None)
        tangent = torch.baddbmm(self.tangent @ other.value, self.value, other.tangent)
        return _Dual(self.value @ other.value, tangent)

    def affine(self, offset: float, factor: float) -> "_Dual":
        value = self.value * factor
        value.diagonal(dim1=-2, dim2=-1).add_(offset)
        return _Dual(value, None if self.tangent is None else self.tangent * factor)

    def step(self, a: float, b: float, c: float) -> "_Dual":
        if c == 0:
            return self.affine(a, b)
        inverse = _invert(self.affine(1 / c, 1.0).value)
        tangent = None if self.tangent is None else -inverse @ self.tangent @ inverse
        return _Dual(inverse, tangent).affine(b / c, (a - b / c) / c)


def _schedule(method: str, low: float, tolerance: float) -> list[Weights]:
    """The steps that take every √eigenvalue of ZY from [low, 1] to within `tolerance` of 1."""
    schedule: list[Weights] = []
    while not schedule or 1 - low > tolerance:
        if method == "halley":  # the optimal weights of Nakatsukasa, Bai and Gygi
            gamma = (4 * (1 - low**2) / low**4) ** (1 / 3)
            root = math.sqrt(1 + gamma)
            a = root + math.sqrt(2 - gamma + 2 * (2 - low**2) / (low**2 * root))
            b = (a - 1) ** 2 / 4
            c = a + b - 1
        else:  # stretch the spectrum until its top lands level with its bottom, but never near zero
            stretch = min(math.sqrt(3 / (1 + low + low**2)), 1.6)
            a, b, c = 1.5 * stretch, -0.5 * stretch**3, 0.0
        schedule.append((a, b, c))
        low *= (a + b * low**2) / (1 + c * low**2)
    return schedule


def _lift(unit: Tensor, slack: float, require: str) -> tuple[Tensor, Tensor]:
    """The ridge that lifts each matrix's spectrum clear of rounding error, and the factor that proves it.

    Both iterations blow up on an eigenvalue that rounding has made negative.
    """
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
    """The root of `A`, or given `G`, the gradient of the root's inner product with `G`."""
    shape, n = A.shape, A.shape[-1]
    if A.numel() == 0:
        return A.new_empty(shape)
    A = symmetrised(A, slack).reshape(-1, n, n)
    scale = A.diagonal(dim1=-2, dim2=-1).abs().sum(-1)[:, None, None]
    nonzero = scale > 0
    if not nonzero.all() and A[~nonzero.flatten()].any():
        raise indefinite_error()
    scale = scale.where(nonzero, 1.0)
    unit = A / scale
    ridge, factor = _lift(unit.detach(), slack, require)
    start = unit + ridge
    if steps is None:
        top = torch.linalg.matrix_norm(start.detach(), keepdim=True)
        start, scale = start / top, scale * top
        eye = torch.eye(n, dtype=A.dtype, device=A.device)
        inverse_trace = torch.linalg.solve_triangular(factor, eye, upper=False).square().sum((-2, -1))
        eps = torch.finfo(A.dtype).eps
        low = max(1 / float((inverse_trace * top.flatten()).max()), eps / 2) ** 0.5
        schedule = _schedule(method, min(low, 0.5), max(tolerance, 4 * eps))
    else:
        schedule = [PUBLISHED_WEIGHTS[method]] * steps

    G = None if G is None else symmetric_part(G).reshape(-1, n, n)
    y = _Dual(start, G)
    z = t = y.step(*schedule[0])
    for k, weights in enumerate(schedule[1:]):
        y, z = y.times(t), t.times(z) if k else z
        t = z.times(y).step(*weights)
    root = y.times(t) if not inverse else t.times(z) if len(schedule) > 1 else z

    power = -0.5 if inverse else 0.5
    if G is None or root.tangent is None:
        return symmetric_part(root.value * (nonzero * scale**power)).reshape(shape)
    grad = symmetric_part(root.tangent)
    if steps is not None:  # short of convergence, the result depends on the trace that scaled it
        through_trace = (power * root.value * G - grad * unit).sum((-2, -1))
        grad = grad + through_trace[:, None].expand(-1, n).diag_embed()
    return (grad * (nonzero * scale ** (power - 1))).reshape(shape)


_iterate_operator = operator(shapes=lambda A, *_: A.new_empty(A.shape))(_iterate)


class IterativeRoot(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(A: Tensor, G: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        with without_autocast(A):
            return _iterate_operator(A, G, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[2]
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        A, G = ctx.saved_tensors
        if G is None:
            return IterativeRoot.apply(A, grads[0], ctx.options), None, None
        with without_autocast(A):  # higher derivatives unroll the iteration
            pull_back = torch.func.vjp(lambda A, G: _iterate(symmetric_part(A), G, *ctx.options), A, G)[1]
            return *pull_back(grads[0]), None

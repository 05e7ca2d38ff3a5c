"""Matrix roots, their layers and the diagnostics, beside the usual ways to write them in torch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ...diagnostics import sharpness, spectral_flatness
from ...linalg import eigh, inv_sqrtm, solve_spd, sqrtm
from ...nn import CovariancePooling, PCADenoising, ZCAWhitening
from .timing import Case, Operation

Map = Callable[[Tensor], Tensor]

_NEWTON_SCHULZ = "5 unrolled Newton-Schulz steps"


def unrolled(A: Tensor, method: str, steps: int, inverse: bool = False) -> Tensor:
    """The published coupled iterations, left to autograd."""
    eye = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    trace = A.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    y, z = A / trace, eye.expand_as(A)
    for _ in range(steps):
        p = z @ y
        t = torch.linalg.solve(eye + 3 * p, 3 * eye + p) if method == "halley" else (3 * eye - p) / 2
        y, z = y @ t, t @ z
    return z / trace.sqrt() if inverse else y * trace.sqrt()


def _covariance(rows: Tensor) -> tuple[Tensor, Tensor]:
    centred = rows - rows.mean(-1, keepdim=True)
    return centred, centred @ centred.mT / rows.shape[-1]


def _isqrt_cov(x: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
    return unrolled(_covariance(x.flatten(2))[1], "newton_schulz", 5)[:, rows, columns]


def _iternorm(covariance: Tensor) -> Tensor:
    eye = torch.eye(covariance.shape[-1], device=covariance.device)
    return unrolled(covariance + 1e-4 * eye, "newton_schulz", 5, inverse=True)


def _pca(covariance: Tensor) -> Tensor:
    scale = (covariance.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) + 1e-4).rsqrt()
    top = torch.linalg.eigh(covariance * scale * scale.mT).eigenvectors[..., covariance.shape[-1] // 2 :]
    return top @ top.mT * scale


def _normalise(matrix: Map, group_size: int, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    channels = x.shape[1]
    centred, covariance = _covariance(x.transpose(0, 1).reshape(channels // group_size, group_size, -1))
    y = (matrix(covariance) @ centred).view(channels, -1) * weight + bias
    return y.view(channels, len(x), *x.shape[2:]).transpose(0, 1).contiguous()


def _solve_in_float64(A: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve(A.double(), b.double()).to(A.dtype)


def _flatness(A: Tensor) -> Tensor:
    values = torch.linalg.eigvalsh(A)
    return values.log().mean(-1).exp() / values.mean(-1)


def _step(function: Map, x: Tensor) -> Operation:
    x = x.detach().requires_grad_()
    incoming = torch.randn_like(function(x))

    def forward_and_backward() -> None:
        x.grad = None
        function(x).backward(incoming)

    return forward_and_backward


def _case(name: str, x: Tensor, ours: Map, peer_name: str, peer: Map) -> Case:
    size = "×".join(map(str, x.shape)) + (" float64" if x.dtype == torch.float64 else "")
    return Case(f"{name} {size}", _step(ours, x), peer_name, _step(peer, x))


def _spd(batch: int, n: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Log-spaced eigenvalues, with condition number 1e4."""
    basis = torch.linalg.qr(torch.randn(batch, n, n, dtype=dtype)).Q
    return (basis * torch.logspace(0, -4, n, dtype=dtype)) @ basis.mT


def _root_cases(A: Tensor) -> Iterator[Case]:
    yield _case("sqrtm", A, sqrtm, _NEWTON_SCHULZ, lambda A: unrolled(A, "newton_schulz", 5))
    halley = partial(sqrtm, method="halley")
    yield _case(
        "sqrtm halley", A, halley, "8 unrolled float64 steps", lambda A: unrolled(A.double(), "halley", 8)
    )


def _other_cases(batch: int, n: int) -> Iterator[Case]:
    A = _spd(batch, n).mT  # not contiguous
    yield _case("inv_sqrtm", A, inv_sqrtm, _NEWTON_SCHULZ, lambda A: unrolled(A, "newton_schulz", 5, True))
    for method, steps in [("halley", 8), ("newton_schulz", 5)]:
        ours, peer = (partial(root, method=method, steps=steps) for root in (sqrtm, unrolled))
        yield _case(f"sqrtm {method} ({steps} steps)", A, ours, "the same, unrolled", peer)
    yield _case("eigh", A, lambda A: eigh(A)[1], "torch", lambda A: torch.linalg.eigh(A)[1])
    ours, peer = (partial(solve, b=torch.randn(batch, n)) for solve in (solve_spd, _solve_in_float64))
    yield _case("solve_spd", A, ours, "torch's solve in float64", peer)
    yield Case(
        f"spectral_flatness {batch}×{n}×{n}",
        partial(spectral_flatness, A),
        "means of torch's eigvalsh",
        partial(_flatness, A),
    )


def _layer_cases(shape: tuple[int, ...], group_size: int) -> Iterator[Case]:
    x, channels = torch.randn(shape), shape[1]
    affine = [nn.Parameter(torch.ones(channels, 1)) for _ in range(2)]
    zca, iternorm = (
        ZCAWhitening(channels, group_size=group_size),
        partial(_normalise, _iternorm, group_size, *affine),
    )
    yield _case(f"ZCAWhitening (groups of {group_size})", x, zca, "IterNorm, unrolled", iternorm)
    pca = partial(_normalise, _pca, channels, *affine)
    yield _case("PCADenoising", x, PCADenoising(channels, channels // 2), "autograd through eigh", pca)


def _pooling_case(*shape: int) -> Case:
    return _case(
        "CovariancePooling", torch.randn(shape), CovariancePooling(), "iSQRT-COV, unrolled", _isqrt_cov
    )


def _sharpness_case() -> Case:
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
    x, labels, parameters = torch.randn(1000, 64), torch.randint(10, (1000,)), list(model.parameters())

    def loss() -> Tensor:
        return nn.functional.cross_entropy(model(x), labels)

    def power_iteration() -> None:
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss(), parameters, create_graph=True))
        v = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0), device="cpu").to(x.device)
        for _ in range(100):
            v = v / v.norm()
            image = torch.cat([p.flatten() for p in torch.autograd.grad(gradient, parameters, v, True)])
            if (image - (image @ v) * v).norm() <= 1e-3 * (image @ v).abs():
                return
            v = image

    return Case(
        "sharpness, MLP", lambda: sharpness(loss, parameters), "power iteration, ≤ 100 steps", power_iteration
    )


def _wide_cases() -> Iterator[Case]:
    sizes = [(1, 3), (100, 3), (4096, 3), (1, 24), (100, 24), (4096, 10), (1, 100), (20, 100), (1, 500)]
    for (batch, n), dtype in itertools.product(sizes, (torch.float32, torch.float64)):
        yield from _root_cases(_spd(batch, n, dtype))
    for batch, n in [(1, 24), (4096, 10), (20, 100), (6, 150)]:
        yield from _other_cases(batch, n)
    for shape, group_size in [
        ((100, 48), 12),
        ((4096, 200), 50),
        ((1, 24, 40, 40), 6),
        ((100, 96, 12, 12), 96),
        ((600, 330), 55),
    ]:
        yield from _layer_cases(shape, group_size)
    for shape in [(1, 96, 6, 6), (100, 24, 10, 10), (16, 200, 7, 7), (16, 100, 14, 14)]:
        yield _pooling_case(*shape)
    # Sizes that no threshold or kernel was tuned on.
    for batch, n in [(3, 57), (300, 17), (50, 37)]:
        yield from _other_cases(batch, n)
    for shape, group_size in [((37, 30, 5, 7), 10), ((200, 72, 3, 3), 24)]:
        yield from _layer_cases(shape, group_size)
    yield _pooling_case(5, 44, 9, 9)


def cases(wide: bool) -> Iterator[Case]:
    """Each case times the forward and the backward pass, except the diagnostics."""
    torch.manual_seed(0)
    if wide:
        yield from _wide_cases()
        return
    yield from _root_cases(_spd(32, 256))
    yield from _root_cases(_spd(32, 64))
    yield from _root_cases(_spd(32, 16))
    yield from _layer_cases((64, 64, 16, 16), 16)
    yield _pooling_case(32, 128, 7, 7)
    yield _sharpness_case()

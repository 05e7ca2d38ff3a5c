"""Numeric damping against a dense evaluation of the formulas."""

from functools import partial

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES


def wavy(y, q):
    """Non-convex, with every pair of outputs interacting."""
    return torch.sin(y * q).sum(-1) + torch.cos(y.sum(-1)) + 0.1 * (y**2).sum(-1)


def dense_directions(loss, y, q, curvature, damping, indefinite="abs"):
    y, q = y.detach().double(), q.double()
    g = torch.func.vmap(torch.func.grad(loss))(y, q).numpy()
    eye = np.eye(y.shape[1])
    if curvature == "sample_fisher":
        return np.stack([np.linalg.solve(np.outer(row, row) + damping * eye, row) for row in g])
    C = g.T @ g / len(g)
    if curvature == "hessian":
        C = torch.func.vmap(torch.func.jacrev(torch.func.grad(loss)))(y, q).mean(0).numpy()
        if indefinite == "abs":
            _, singular_values, vectors = np.linalg.svd(C)
            C = vectors.T * singular_values @ vectors
    return np.linalg.solve(C + damping * eye, g.T).T


def gradient(criterion, y, *args, **kwargs):
    y = y.detach().requires_grad_()
    criterion(y, *args, **kwargs).backward()
    return y.grad


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("shape", [(9, 4), (3, 11), (1, 5), (6, 1), (4, 4)])
@pytest.mark.parametrize("damping", [1e-7, 0.3])
def test_directions_equal_the_dense_formulas(curvature, shape, damping):
    y, q = torch.randn(2, *shape, dtype=torch.float64)
    expected = dense_directions(wavy, y, q, curvature, damping)
    criterion = NewtonLoss(wavy, curvature, damping)
    close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)
    close(gradient(criterion, y, q) * shape[0], expected)
    close(gradient(NewtonLoss(wavy, curvature, damping, reduction="sum"), y, q), expected)
    close(y - criterion.target(y, q), expected)
    assert criterion(y.requires_grad_(), q) == wavy(y, q).mean()


def test_keep_is_the_published_formula():
    y, q = torch.randn(2, 7, 4, dtype=torch.float64) / 10  # the cosine is concave here
    kept = y - NewtonLoss(wavy, "hessian", 0.01, indefinite="keep").target(y, q)
    np.testing.assert_allclose(kept, dense_directions(wavy, y, q, "hessian", 0.01, "keep"))
    assert not np.allclose(kept, dense_directions(wavy, y, q, "hessian", 0.01))


@pytest.mark.parametrize("least", [1.0, 0.0, -1e-17, -1e-9, -0.2, -3.0])
@pytest.mark.parametrize("indefinite", ["abs", "keep"])
def test_only_a_negative_eigenvalue_that_matters_takes_an_eigendecomposition(least, indefinite, monkeypatch):
    values = torch.tensor([least, 2.0, 1e6], dtype=torch.float64)
    if least > -1e-15 or (indefinite == "keep" and least > -0.5):
        monkeypatch.setattr(torch.linalg, "eigh", None)
    y = torch.zeros(4, 3, dtype=torch.float64)
    criterion = NewtonLoss(lambda y: (values * y**2 / 2 + y).sum(1), "hessian", 0.5, indefinite=indefinite)
    expected = 1 / ((values.abs() if indefinite == "abs" else values) + 0.5)
    np.testing.assert_allclose(-criterion.target(y)[0], expected, rtol=1e-13)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("shape", [(9, 4), (3, 11)])
def test_the_layer_equals_the_dense_formula(reduction, shape):
    y, q = torch.randn(2, *shape, dtype=torch.float64)
    layer = InjectFisher(0.3, reduction=reduction)
    found = gradient(lambda y: getattr(wavy(layer(y), q), reduction)(), y)
    expected = dense_directions(wavy, y, q, "fisher", 0.3)
    np.testing.assert_allclose(found, expected / (len(y) if reduction == "mean" else 1))


def test_an_undamped_step_solves_a_quadratic():
    y, q = torch.randn(2, 5, 3)
    criterion = NewtonLoss(lambda y, q: (y - q).square().sum(1) / 2, "hessian", 0)
    torch.testing.assert_close(criterion.target(y, q), q)


def test_cross_entropy_with_its_singular_hessian_and_no_damping():
    y, labels = torch.randn(8, 4, dtype=torch.float64), torch.randint(4, (8,))
    p = y.softmax(1)
    C = (torch.diag_embed(p) - p[:, :, None] * p[:, None]).mean(0)
    expected = (p - F.one_hot(labels, 4)) @ torch.linalg.pinv(C, rtol=1e-10)
    torch.testing.assert_close(y - NewtonLoss(F.cross_entropy, "hessian", 0).target(y, labels), expected)


def linear(y, g):
    return (y * g).sum(1)


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
@pytest.mark.parametrize("damping", [0.0, 0.1])
def test_fisher_keeps_the_rows_that_a_spike_dwarfs(shape, damping):
    g = torch.randn(shape)
    g[1] *= 1e12
    with mpmath.workdps(80):
        rows = mpmath.matrix(g.tolist())
        exact = rows * (rows.T * rows / shape[0] + max(damping, 1e-30) * mpmath.eye(shape[1])) ** -1
    found = gradient(NewtonLoss(linear, "fisher", damping, reduction="sum"), torch.zeros(shape), g)
    np.testing.assert_allclose(
        found, np.array(exact.tolist(), dtype=float), rtol=1e-5 if damping else 1e-2, atol=1e-9
    )


@given(
    scale=st.integers(-12, 12),
    condition=st.integers(0, 12),
    count=st.integers(1, 9),
    size=st.integers(1, 7),
    signs=st.sampled_from(["positive", "indefinite", "singular", "zero"]),
    damping=st.sampled_from(["auto", "auto", 1e-3, 1.0]),
    seed=st.integers(0, 2**16),
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("curvature", CURVATURES)
def test_directions_are_finite_and_downhill(
    curvature, dtype, scale, condition, count, size, signs, damping, seed
):
    torch.manual_seed(seed)
    if dtype == torch.float16:
        scale /= 4  # its range ends at 65,504
    spectrum = torch.logspace(0, -condition, size, dtype=torch.float64) * 10.0**scale
    spectrum *= {"positive": 1, "zero": 0}.get(
        signs, 1 - torch.arange(size) % 2 * (1 + (signs == "indefinite"))
    )
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    A = basis * spectrum @ basis.T
    slopes = (
        torch.randn(count, size, dtype=torch.float64) @ A if signs == "positive" else torch.randn(count, size)
    )

    def loss(y):
        return (y.double() @ A * y).sum(1) / 2 + linear(
            y, slopes * (1 if signs == "positive" else 10.0**scale)
        )

    y = torch.randn(count, size).to(dtype)
    g = gradient(lambda y: loss(y).sum(), y).double()
    criterion = NewtonLoss(loss, curvature, damping, reduction="sum")
    for _ in range(5):  # a batch of one needs four steps before a running Hessian acts
        d = gradient(criterion, y).double()
        assert d.isfinite().all()
        assert (g * d).sum() > 0 or not g.any()


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("damping", ["auto", 0.0, 0.1])
def test_a_zero_gradient_stays_zero(curvature, damping):
    found = gradient(NewtonLoss(lambda y: y.square().sum(1), curvature, damping), torch.zeros(4, 3))
    assert not found.any()


@pytest.mark.parametrize("loss", [lambda y: y.abs().sum(1), lambda y: y.sum(1), lambda y: y.relu().sum(1)])
def test_zero_curvature_leaves_the_gradient(loss):
    criterion = NewtonLoss(loss, "hessian")
    for y in torch.randn(2, 5, 3):
        torch.testing.assert_close(gradient(criterion, y), gradient(lambda y: loss(y).mean(), y))


def test_an_infinite_hessian_beside_a_finite_gradient():
    y = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
    for criterion in (NewtonLoss(lambda y: (y**1.5).sum(1), "hessian", damping) for damping in ("auto", 0.1)):
        assert all(gradient(criterion, y).isfinite().all() for _ in range(3))


class FusedWavy(torch.nn.Module):
    output_dims = 1

    def forward(self, y, q):
        return wavy(y, q)

    def derivatives(self, y, q):
        self.used = True
        rows = y.reshape(-1, y.shape[-1]), q.reshape(-1, y.shape[-1])
        hessians = torch.func.vmap(torch.func.jacrev(torch.func.grad(wavy)))(*rows)
        g = torch.func.vmap(torch.func.grad(wavy))(*rows).reshape(y.shape)
        return wavy(y, q), g, lambda weights: torch.einsum("i,ijk->jk", weights, hessians)


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 3, 4)])
@pytest.mark.parametrize("damping", ["auto", 0.5])
@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_a_fused_loss_gives_what_autograd_gives(curvature, shape, damping, spread):
    loss = FusedWavy()
    fused = NewtonLoss(loss, curvature, damping)
    traced = NewtonLoss(wavy, curvature, damping, batch_dims=len(shape) - 1)
    for _ in range(6):
        y, q = spread * torch.randn(2, *shape, dtype=torch.float64)
        torch.testing.assert_close(gradient(fused, y, q), gradient(traced, y, q))
    assert loss.used


def test_a_loss_is_asked_once_for_matrices_that_are_too_large(monkeypatch):
    monkeypatch.setattr("newton_losses._loss._LARGEST_FUSED_MATRIX", 3)
    loss = FusedWavy()
    criterion = NewtonLoss(loss, "hessian", 0.5)
    for size, used in [(4, True), (4, False), (3, True)]:
        loss.used, (y, q) = False, torch.randn(2, 5, size, dtype=torch.float64)
        torch.testing.assert_close(
            gradient(criterion, y, q), gradient(NewtonLoss(wavy, "hessian", 0.5), y, q)
        )
        assert loss.used == used


def test_a_subclass_does_not_inherit_derivatives_of_another_value():
    class Negated(FusedWavy):
        def forward(self, y, q):
            return -wavy(y, q)

    y, q = torch.randn(2, 5, 4)
    expected = -gradient(NewtonLoss(wavy), y, q)
    torch.testing.assert_close(gradient(NewtonLoss(Negated()), y, q), expected)


@pytest.mark.parametrize("curvature", ["fisher", "hessian"])
def test_last_step_reports_the_step(curvature):
    y, q = torch.randn(2, 8, 3, dtype=torch.float64)
    criterion = NewtonLoss(wavy, curvature, 0.2)
    assert criterion.last_step is None
    d, g = gradient(criterion, y, q), gradient(lambda y: wavy(y, q).sum(), y)
    hessians = torch.func.vmap(torch.func.jacrev(torch.func.grad(wavy)))(y, q)
    spectrum = torch.linalg.eigvalsh(g.T @ g / 8 if curvature == "fisher" else hessians.mean(0))
    angle = torch.rad2deg(F.cosine_similarity(d.flatten(), g.flatten(), 0).acos())
    expected = {"damping": 0.2, "min_eigenvalue": spectrum[0], "max_eigenvalue": spectrum[-1], "angle": angle}
    assert criterion.last_step.as_dict() == pytest.approx({name: float(x) for name, x in expected.items()})


@pytest.mark.parametrize("indefinite", ["abs", "keep"])
def test_the_matrix_free_hessian_solves_the_same_system(indefinite, monkeypatch):
    y, q = torch.randn(2, 3, 1100, dtype=torch.float64)

    def loss(y, q):
        return (torch.sin(y) * q).sum(-1) / 10 - y.mean(-1).square() * 2000

    d = y - NewtonLoss(loss, "hessian", 1.0, indefinite=indefinite).target(y, q)
    monkeypatch.setattr("newton_losses._curvature._hessian._DENSE_LIMIT", 2000)
    dense = y - NewtonLoss(loss, "hessian", 1.0, indefinite=indefinite).target(y, q)
    assert 0 < (d - dense).norm() < 0.01 * dense.norm()
    if indefinite == "abs":
        assert ((d * gradient(lambda y: loss(y, q).sum(), y)).sum(1) > 0).all()


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("damping", ["auto", 0.1])
def test_outputs_too_large_for_a_square_matrix(curvature, damping):
    y, q = torch.randn(2, 2, 300_000)  # the matrix would take 720 GB
    criterion = NewtonLoss(F.mse_loss, curvature, damping)
    for _ in range(2):
        assert F.cosine_similarity(gradient(criterion, y, q).flatten(), (y - q).flatten(), 0) > 0.99

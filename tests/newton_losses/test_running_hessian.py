"""The automatic Hessian: it corrects steady curvature, and leaves any other alone."""

import math

import pytest
import torch
import torch.nn.functional as F

from newton_algorithms import NDCGLoss, RankingLoss
from newton_losses import NewtonLoss


def gradient(criterion, y, *args):
    y = y.detach().requires_grad_()
    criterion(y, *args).backward()
    return y.grad


def quadratic(A):
    return lambda y: (y.flatten(1) @ A * y.flatten(1)).sum(1) / 2


def power_of(A, exponent):
    values, vectors = torch.linalg.eigh(A)
    return vectors * (values.abs() / values.abs().mean()) ** exponent @ vectors.T


@pytest.mark.parametrize("shape", [(6,), (2, 3), (80,)])
@pytest.mark.parametrize("sign", [1, -1])
def test_steady_curvature_is_corrected_from_the_second_step(shape, sign):
    size = math.prod(shape)
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    A = basis * torch.logspace(0, 4, size) @ basis.T * sign
    criterion, y = NewtonLoss(quadratic(A), "hessian", reduction="sum"), torch.randn(64, *shape).double()
    g = y.flatten(1) @ A
    torch.testing.assert_close(gradient(criterion, y).flatten(1), g)
    torch.testing.assert_close(gradient(criterion, y).flatten(1), g @ power_of(A, -0.75))
    torch.testing.assert_close((y - criterion.target(y)).flatten(1), g @ power_of(A, -0.75))
    assert criterion.last_step.eigenvalue_range == pytest.approx(sorted([sign, sign * 1e4]))


def laplacian(size):
    return -F.pad(torch.eye(size, dtype=torch.float64), (1, 1)).diff(n=2)


def test_a_large_grid_is_corrected_along_its_axes():
    rows, columns = laplacian(36), laplacian(30)
    A = torch.kron(rows, torch.eye(30)) + torch.kron(torch.eye(36), columns.contiguous())

    def loss(y):
        return (rows @ y + y @ columns).square().sum((1, 2, 3)) / 2

    criterion, y = NewtonLoss(loss, "hessian", reduction="sum"), torch.randn(4, 1, 36, 30).double()
    g = gradient(criterion, y).flatten(1)
    torch.testing.assert_close(
        gradient(criterion, y).flatten(1), g @ power_of(A @ A, -0.75), atol=1e-5, rtol=1e-5
    )


def test_a_long_output_is_corrected_along_its_coordinates():
    weights = torch.logspace(0, 3, 5000, dtype=torch.float64)
    criterion, y = NewtonLoss(lambda y: weights * y.square(), "hessian"), torch.randn(4, 5000).double()
    g = gradient(criterion, y)
    torch.testing.assert_close(gradient(criterion, y), g * (weights / weights.mean()) ** -0.75)


def test_padding_of_any_name_gets_no_gradient():
    def loss(y, lengths):
        real = torch.arange(6) < lengths[:, None]
        return (torch.where(real, y, 0).double() @ laplacian(6)).square().sum(1)

    criterion, lengths = NewtonLoss(loss, "hessian"), torch.tensor([6] * 14 + [5, 3])
    for y in torch.randn(2, 16, 6):
        found = gradient(criterion, y, lengths)
    assert criterion.last_step.angle > 10
    assert torch.equal(found.count_nonzero(1), lengths)


@pytest.mark.parametrize(
    ("loss", "draw"),
    [
        (F.mse_loss, lambda: torch.randn(2, 50, 4)),
        (F.mse_loss, lambda: torch.randn(2, 1, 4)),
        (F.cross_entropy, lambda: (torch.randn(64, 10) * 3, torch.randint(10, (64,)))),
        (F.cross_entropy, lambda: (torch.randn(64, 3000) * 3, torch.randint(3000, (64,)))),
        (F.cross_entropy, lambda: (12 * torch.eye(16) + 3 * torch.randn(16, 16), torch.arange(16))),
        (lambda y, v: (y * v).sum(1).square().mean(), lambda: torch.randn(2, 20, 30)),
        (RankingLoss(), lambda: torch.randn(2, 50, 10)),
    ],
)
def test_curvature_that_is_even_or_erratic_is_left_alone(loss, draw):
    criterion = NewtonLoss(loss, "hessian")
    for _ in range(140):
        y, target = draw()
        found, expected = gradient(criterion, y, target), gradient(loss, y, target)
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_single_samples_with_nothing_in_common_are_only_probed(monkeypatch):
    monkeypatch.setattr(torch.linalg, "eigh", None)
    criterion = NewtonLoss(lambda y, v: (y @ v).square().sum(1), "hessian")
    for _ in range(140):
        gradient(criterion, torch.randn(1, 100), torch.randn(100, 10))


def test_single_samples_of_steady_curvature_are_corrected_and_resume_exactly():
    loss = quadratic(torch.logspace(0, 3, 100).diag())
    criterion, angles = NewtonLoss(loss, "hessian"), []
    for y in torch.randn(6, 1, 100):
        resumed = NewtonLoss(loss, "hessian")
        resumed.load_state_dict(criterion.state_dict())
        assert torch.equal(gradient(resumed, y), gradient(criterion, y))
        assert torch.equal(resumed.get_extra_state(), criterion.get_extra_state())
        angles.append(criterion.last_step.angle)
    assert [angle > 1 for angle in angles] == [False] * 5 + [True]


def test_the_direction_is_linear_in_a_rare_event():
    """So events keep their weight against the steps without one, and their rate is learned."""
    y = torch.logit(torch.tensor([0.3, 1e-4])).expand(256, 2)
    criterion, calm = NewtonLoss(F.binary_cross_entropy_with_logits, "hessian"), torch.zeros(256, 2)
    for _ in range(20):
        without = gradient(criterion, y, calm)
    event = calm.index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(1.0))
    assert gradient(criterion, y, event)[0, 1] / without[0, 1] == pytest.approx(-(1 - 1e-4) / 1e-4, rel=1e-3)
    assert criterion.last_step.angle > 1


class Counted:
    output_dims = 1

    def __init__(self):
        self.step, self.refreshes = -1, set()

    def __call__(self, y):
        return y.square().sum(1)

    def derivatives(self, y):
        self.step += 1
        return (
            self(y),
            2 * y,
            lambda weights: self.refreshes.add(self.step) or 2 * weights.sum() * torch.eye(y.shape[1]),
        )


@pytest.mark.parametrize(
    ("shape", "steps"),
    [((8, 3), {0, 32, 64, 96}), ((8, 20), {0, 60}), ((1, 20), {0, 1, 2, 3, 63}), ((8, 1100), set())],
)
def test_refreshes_are_spaced_by_their_work(shape, steps):
    loss = Counted()
    criterion = NewtonLoss(loss, "hessian")
    for _ in range(100):
        gradient(criterion, torch.randn(shape))
    assert loss.refreshes == steps


def test_a_long_list_is_never_differentiated_twice_by_autograd(monkeypatch):
    monkeypatch.setattr("newton_losses._loss.differentiate", None)
    y, labels = torch.randn(1, 1100), torch.randint(4, (1, 1100))
    torch.testing.assert_close(
        gradient(NewtonLoss(NDCGLoss("neural_sort"), "hessian"), y, labels),
        gradient(NDCGLoss("neural_sort"), y, labels),
    )


def test_another_size_passes_unchanged_until_it_lasts():
    criterion = NewtonLoss(lambda y: y.square() * torch.logspace(0, 3, y.shape[1]), "hessian")

    def is_corrected(size):
        gradient(criterion, torch.randn(8, size))
        return criterion.last_step.angle > 1

    assert [is_corrected(size) for size in (3, 3, 5, 3)] == [False, True, False, True]
    assert [is_corrected(5) for _ in range(36)] == [False] * 34 + [True] * 2


def fit(loss, make_targets, inputs, outputs, steps):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, 32), torch.nn.Tanh(), torch.nn.Linear(32, outputs))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(steps):
        x = torch.randn(32, inputs)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
        optimizer.zero_grad()
        loss(model(x), make_targets(x)).mean().backward()
        optimizer.step()
    x = torch.randn(4000, inputs)
    return model(x).detach(), make_targets(x)


def test_the_hessian_solves_an_ill_conditioned_quadratic():
    basis, truth = torch.linalg.qr(torch.randn(10, 10)).Q, torch.randn(8, 10) / 3
    A = basis * torch.logspace(0, 4, 10) @ basis.T

    def loss(y, q):
        return ((y - q) @ A * (y - q)).sum(1) / 2

    plain, newton = (
        F.mse_loss(*fit(f, lambda x: x @ truth, 8, 10, 1500)) for f in (loss, NewtonLoss(loss, "hessian"))
    )
    assert newton < plain / 20


@pytest.mark.parametrize("ridge", [0.0, 1e-4])
def test_a_nearly_flat_direction_does_no_harm(ridge):
    def loss(y, q):
        return (y - q)[:, 0].square() + (y - q)[:, 1].abs() + ridge * (y - q)[:, 1].square()

    def make_targets(x):
        return torch.stack([torch.sin(2 * x[:, 0]) + x[:, 1], torch.cos(2 * x[:, 1])], 1) + 0.1 * torch.randn(
            len(x), 2
        )

    plain, newton = (
        loss(*fit(f, make_targets, 2, 2, 1500)).mean() for f in (loss, NewtonLoss(loss, "hessian"))
    )
    assert newton < (1.05 if ridge else 1.001) * plain

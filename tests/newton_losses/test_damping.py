"""Automatic damping: it absorbs spikes, uses steady curvature, and leaves the minimiser where it was."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F

from newton_losses import NewtonLoss

CURVATURES = ["fisher", "hessian", "sample_fisher"]
UNBIASED = ["fisher", "hessian"]


def gradient(criterion, y, *args):
    y = y.detach().requires_grad_()
    criterion(y, *args).backward()
    return y.grad


def weighted_bowl(y, weights):
    return weights * ((y - 1).square() * torch.tensor([1.0, 2.0, 3.0])).sum(1)


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_scaling_the_loss_scales_the_direction(curvature, scale):
    plain, scaled = NewtonLoss(weighted_bowl, curvature), NewtonLoss(weighted_bowl, curvature)
    for step in range(8):
        y, weights = torch.randn(6, 3, dtype=torch.float64), torch.rand(6, dtype=torch.float64)
        weights[0] *= 1e3 if step == 6 else 1
        torch.testing.assert_close(gradient(scaled, y, weights * scale) / scale, gradient(plain, y, weights))


@pytest.mark.parametrize("curvature", UNBIASED)
@pytest.mark.parametrize("count", [1, 50, 100_000])
def test_ordinary_gradients_keep_their_size(curvature, count):
    criterion = NewtonLoss(F.mse_loss, curvature)
    for _ in range(6):
        y, q = torch.randn(2, count, 2)
        torch.testing.assert_close(
            gradient(criterion, y, q), gradient(F.mse_loss, y, q), rtol=0.01, atol=1e-8
        )


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("count", [1, 2, 16])
@pytest.mark.parametrize("first", ["calm", "one spike", "all spikes", "zero", "tiny"])
def test_a_spike_is_absorbed_whatever_the_first_batch_held(curvature, count, first):
    criterion = NewtonLoss(weighted_bowl, curvature)
    calm = torch.ones(count)
    spike = torch.cat([torch.tensor([1e12]), calm[1:]])
    starts = {
        "calm": calm,
        "one spike": spike,
        "all spikes": 1e12 * calm,
        "zero": 0 * calm,
        "tiny": 1e-12 * calm,
    }
    gradient(criterion, torch.randn(count, 3), starts[first])
    for _ in range(30 if first == "tiny" else 5):
        gradient(criterion, torch.randn(count, 3), calm)
    y = torch.randn(count, 3)
    ordinary = gradient(lambda y: weighted_bowl(y, calm).mean(), y).norm()
    assert 0.05 * ordinary < gradient(criterion, y, calm).norm() < 2 * ordinary
    assert gradient(criterion, y, spike).norm() < 2 * ordinary
    assert 0.05 * ordinary < gradient(criterion, y, calm).norm() < 2 * ordinary


@pytest.mark.parametrize("curvature", CURVATURES)
def test_frequent_spikes_that_the_loss_does_not_show_stay_absorbed(curvature):
    def loss(y, steepness):  # the value is that of a steepness of 1
        return y.square() + (steepness - 1) * (y - y.detach())

    criterion, sizes = NewtonLoss(loss, curvature), []
    for step in range(400):
        steepness = torch.ones(20, 1)
        steepness[0] = 10 ** (6 * torch.rand(())) if step % 10 == 9 else 1
        sizes.append(gradient(criterion, torch.randn(20, 1), steepness).norm())
    assert max(sizes) < 40 * sizes[0]


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("count", [1, 16])
def test_gradients_that_grow_for_good_are_let_through(curvature, count):
    criterion, y = NewtonLoss(lambda y, slope: 1 + slope * y, curvature), torch.zeros(count)
    for slope in [1e-6] * 50 + [1.0] * 60:
        found = gradient(criterion, y, slope)
    assert found.sum() > 0.2


def test_a_hessian_that_is_mostly_noise_leaves_the_gradient_alone():
    def loss(y, directions):
        return (y * directions).sum(1).square()

    criterion = NewtonLoss(loss, "hessian")
    for _ in range(200):
        gradient(criterion, *torch.randn(2, 20, 30))
    assert 0 < criterion.last_step.angle < 0.2


def learn_constant(loss, targets, start, rate):
    """The mean of a lone parameter over the second half of a run of Adam on the rows of `targets`."""
    value, first, second, tail = start, 0.0, 0.0, []
    for step, target in enumerate(targets, 1):
        g = gradient(loss, torch.full(target.shape, value), target).sum().item()
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
        value -= rate * first / (1 - 0.9**step) / (math.sqrt(second / (1 - 0.999**step)) + 1e-12)
        tail.append(value)
    return sum(tail[len(tail) // 2 :]) / len(tail[len(tail) // 2 :])


@pytest.mark.parametrize("curvature", UNBIASED)
def test_the_mean_of_a_skewed_target_is_learned(curvature):
    targets = torch.randn(500, 8, 1).mul(1.5).exp()
    plain = learn_constant(F.mse_loss, targets, 0.0, 0.05)
    assert learn_constant(NewtonLoss(F.mse_loss, curvature), targets, 0.0, 0.05) == pytest.approx(
        plain, rel=0.03
    )


@pytest.mark.parametrize("curvature", UNBIASED)
@pytest.mark.parametrize("at_prior", [True, False])
@pytest.mark.parametrize(
    ("rate", "count", "steps", "tolerance"),
    [(0.02, 1, 1500, 0.03), (0.02, 8, 600, 0.03), (0.02, 100, 400, 0.03), (0.001, 100, 1200, 0.1)],
)
def test_the_rate_of_rare_events_is_learned(curvature, at_prior, rate, count, steps, tolerance):
    targets = (torch.rand(steps, count, 1) < rate).float()
    start, loss = math.log(rate / (1 - rate)) if at_prior else 0.0, F.binary_cross_entropy_with_logits
    plain = learn_constant(loss, targets, start, 0.05)
    shifted = NewtonLoss(lambda y, target: loss(y, target) + (10 if at_prior else -10), curvature)
    damped = learn_constant(shifted, targets, start, 0.05)
    assert math.exp(damped) == pytest.approx(math.exp(plain), rel=tolerance)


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


@pytest.mark.parametrize("curvature", CURVATURES)
def test_losses_kept_for_logging_hold_no_batch(curvature):
    def live_batches():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.numel() == 7 * 13 for x in gc.get_objects())

    criterion, history = NewtonLoss(F.mse_loss, curvature), []
    bias = torch.zeros(13, requires_grad=True)

    def run(steps):
        for _ in range(steps):
            history.append(criterion(torch.randn(7, 13) + bias, torch.randn(7, 13)))
            history[-1].backward()
        return live_batches()

    assert run(3) == run(30)

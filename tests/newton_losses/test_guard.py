"""The spike guard: it passes every gradient that the loss explains, and caps those that it does not."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES


def gradient(criterion, y, *args):
    y = y.detach().requires_grad_()
    criterion(y, *args).backward()
    return y.grad


def layered(loss):
    layer = InjectFisher()
    return lambda y, *args: loss(layer(y), *args)


def assert_plain_on_every_step(wrap, loss, batches):
    criterion = wrap(loss)
    for step, batch in enumerate(batches):
        assert torch.equal(gradient(criterion, *batch), gradient(loss, *batch)), step


either = pytest.mark.parametrize("wrap", [NewtonLoss, layered])


@either
@pytest.mark.parametrize("rate", [0.1, 1e-3, 1e-4, 1e-6])
@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (256, 1), (256, 40), (64, 1000), (20_000, 1)])
@pytest.mark.parametrize(("offset", "spread"), [(0.0, 0.0), (0.0, 3.0), (10.0, 0.1), (-1e-3, 1.0)])
def test_rare_events_pass(wrap, rate, shape, offset, spread):
    def batches():
        for step in range(90):
            y = math.log(rate / (1 - rate)) + spread * (torch.randn(shape) + torch.randn(()) / 10)
            events = torch.rand(shape) < y.sigmoid()
            events[0, 0] |= step in (3, 20, 21, 85)
            yield y, events.float()

    assert_plain_on_every_step(
        wrap, lambda y, q: F.binary_cross_entropy_with_logits(y, q) + offset, batches()
    )


@either
@pytest.mark.parametrize("confidence", [6.0, 12.0, 30.0])
@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("scale", [1.0, 2.0**16])
def test_a_confident_classifiers_mistakes_pass_from_the_first_step(wrap, confidence, size, scale):
    def batches():
        for step in range(80):
            logits = confidence * torch.eye(size) + torch.randn(size, size) * (step > 30)
            if step % 13 == 0:
                logits[0, 0] = 0
            yield logits, torch.arange(size)

    assert_plain_on_every_step(wrap, lambda y, labels: scale * F.cross_entropy(y, labels), batches())


def test_the_known_mistake_keeps_its_norm():
    logits = 12 * torch.eye(16)
    logits[0, 0] = 0
    for curvature in CURVATURES:
        found = gradient(NewtonLoss(F.cross_entropy, curvature), logits, torch.arange(16))
        assert found.norm() == pytest.approx(0.0605, rel=1e-3)


@pytest.mark.parametrize("count", [1, 4, 64, 4096])
@pytest.mark.parametrize("sigma", [1.5, 3.0, 5.0])
def test_heavy_tailed_targets_pass(count, sigma):
    batches = ((torch.full((count, 1), 2.0), torch.randn(count, 1).mul(sigma).exp()) for _ in range(400))
    assert_plain_on_every_step(NewtonLoss, F.mse_loss, batches)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("frequency", [0.02, 0.2, 0.6])
def test_rare_rewards_pass_whichever_way_they_move_the_loss(sign, frequency):
    def loss(y, rewards):
        return sign * (rewards * y.log_softmax(1)[:, 0]).mean()

    batches = (
        (torch.randn(16, 4), 1e-3 * torch.randn(16) + (torch.rand(16) < frequency / 16)) for _ in range(300)
    )
    assert_plain_on_every_step(NewtonLoss, loss, batches)


def spiking(y, steepness):
    """A bowl whose value is that of a steepness of 1."""
    return y.square().sum(1) + (steepness - 1) * (y - y.detach()).sum(1)


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("count", [1, 2, 16])
@pytest.mark.parametrize("first", [1.0, 1e12, 1e-12])
@pytest.mark.parametrize("offset", [0.0, -3.0, 1e3])
def test_a_spike_is_capped_whatever_the_first_batch_held(curvature, count, first, offset):
    criterion, calm = NewtonLoss(lambda y, k: spiking(y, k) + offset, curvature), torch.ones(count)
    gradient(criterion, torch.randn(count, 3), first * calm)
    for _ in range(70):
        gradient(criterion, torch.randn(count, 3), calm)
    y = torch.full((count, 3), 0.6)
    ordinary, found = (
        gradient(criterion, y, calm),
        gradient(criterion, y, torch.cat([1e12 * calm[:1], calm[1:]])),
    )
    assert found.norm() < 5 * ordinary.norm()
    assert (found[0] > 0).all()
    torch.testing.assert_close(found[1:], ordinary[1:], rtol=0.2, atol=0)


def test_a_spike_that_moves_the_loss_a_little_is_capped():
    """As when one entry of a naive cross-entropy saturates: twice the loss, 100 times the gradient."""
    criterion, calm = NewtonLoss(lambda y, k, extra: spiking(y, k) + extra), torch.ones(50)
    for _ in range(70):
        ordinary = gradient(criterion, torch.randn(50, 3), calm, 0.0)
    found = gradient(criterion, torch.randn(50, 3), torch.cat([1400 * calm[:1], calm[1:]]), 3.0)
    assert found.norm() < 2 * ordinary.norm()


def test_spikes_in_most_batches_are_capped():
    criterion, sizes = NewtonLoss(spiking), []
    for _ in range(500):
        steepness = torch.where(torch.rand(100) < 0.007, 1e6, 1.0)  # half of the batches
        sizes.append(gradient(criterion, torch.randn(100, 3), steepness).norm())
    assert max(sizes[64:]) < 10 * min(sizes)


def test_the_layer_caps_only_what_no_mistake_could_give():
    criterion, calm = layered(lambda y, k: spiking(y, k).mean()), torch.ones(4)
    for _ in range(10):
        gradient(criterion, torch.randn(4, 3), calm)
    found = gradient(criterion, torch.zeros(4, 3), torch.tensor([1e12, 1e4 + 1, 2.0, 1.0]))
    assert 0 < found[0, 0] < 10
    assert found[1:, 0].tolist() == [2500, 0.25, 0]


@pytest.mark.parametrize("count", [1, 16])
def test_gradients_that_grow_for_good_are_let_through(count):
    criterion, y = NewtonLoss(lambda y, slope: 1 + slope * y), torch.zeros(count)
    for slope in [1e-6] * 70 + [1.0] * 50:
        found = gradient(criterion, y, slope)
    assert found.sum() == 1


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scaling_the_loss_scales_the_direction(curvature, scale):
    def loss(y, steepness):
        return spiking(y * torch.tensor([1.0, 3.0, 30.0]), steepness)

    plain, scaled = NewtonLoss(loss, curvature), NewtonLoss(lambda y, k: scale * loss(y, k), curvature)
    for step in range(40):
        y, steepness = torch.randn(40, 3), torch.ones(40)
        steepness[0] = 1e6 if step == 30 else 1
        torch.testing.assert_close(
            gradient(scaled, y, steepness) / scale, gradient(plain, y, steepness), rtol=1e-4, atol=1e-5
        )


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


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("extreme", [None, "tiny", "max"])
def test_the_size_of_a_large_batch_is_right_over_the_whole_range(dtype, extreme):
    limits = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    g = (torch.rand(8, 4096, dtype=torch.float64) * (getattr(limits, extreme) if extreme else 1)).to(dtype)
    layer, y = InjectFisher(reduction="sum"), torch.zeros_like(g, requires_grad=True)
    layer(y).backward(g)
    expected = g.double().square().sum(1).mean().sqrt().item()
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    assert layer._stepper.state.guard.sizes[-1] == pytest.approx(expected, rel=tolerance, abs=0)

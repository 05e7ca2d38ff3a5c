"""The guard's Triton kernel against its definition."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import RankingLoss
from newton_losses import InjectFisher, NewtonLoss
from newton_losses._core.verdicts import TOLERANCES, relative_error, verdicts
from newton_losses._curvature import CURVATURES
from newton_losses._guard import Guard
from newton_losses._guard.dispatch import guard_trial
from newton_losses._scalars import as_tensor, read

pytest.importorskip("triton")

from newton_losses._guard.kernel import screen

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_right_kernel_passes_its_trial(triton_device, dtype, is_large):
    with torch.device("cpu"):
        assert relative_error(guard_trial, "", is_large, dtype, triton_device) < TOLERANCES[dtype] / 2


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize(("shape", "is_large"), [((1, 1), False), ((40, 3), False), ((3, 1400), True)])
def test_a_run_with_spikes_ties_and_overflows(triton_device, shape, is_large, blind):
    on_host, on_device, capped = Guard(), Guard(), 0
    for step in range(75):
        rows, loss = 1 + torch.rand(shape) * (step % 3), 2 + torch.randn(()).item() / 10 * (step % 5 > 0)
        rows[0] *= {4: 1e6, 15: 1e3, 19: 1e30, 25: math.inf, 26: math.nan, 40: 1e6, 41: 1e6, 70: 1e6}.get(
            step, 1
        )
        rows *= {30: 0, 50: 1e8}.get(step, 1)
        loss = 0.0 if blind else {40: 1e9, 41: math.nan}.get(step, loss)
        total, unit = rows.double().square().sum().item() / 4, torch.tensor(0.5).double() if step % 2 else 0.5
        expected = on_host.screen(rows.cpu(), 0.5, total, loss, len(rows), blind=blind)
        summed_loss = None if blind else as_tensor(loss * len(rows), triton_device)
        found = screen(on_device, rows.T.contiguous().T, unit, summed_loss, is_large)
        assert_close(found.rows.cpu(), expected.rows, equal_nan=True)
        for ours, right in zip((*found[1:-1], *found.guard), (*expected[1:-1], *expected.guard), strict=True):
            assert_close(as_tensor(ours, "cpu"), as_tensor(right, "cpu"), equal_nan=True)
        on_host, on_device = expected.guard, found.guard
        capped += bool((found.rows < rows).any())
    assert capped >= 2


@pytest.fixture
def use_kernel(triton_device, monkeypatch):
    """Once called, the wrapper treats the device as a GPU. It must then meet the kernel."""

    def switch():
        if triton_device.type == "cpu":
            monkeypatch.setattr("newton_losses._guard.dispatch._DEVICE_TYPE", "cpu")
            monkeypatch.setattr(read, "__code__", (lambda value: value.double()).__code__)
            monkeypatch.setattr(verdicts, "trusts", lambda trial, *_: verdicts.passed.add((trial,)) or True)

    yield switch
    assert guard_trial in {key[0] for key in verdicts.passed}


def spiky(y, q):
    return (y - q).square().mean() + (y[0, 0].abs() + 1e-30).sqrt() / 100


def layered():
    layer = InjectFisher()
    return lambda y, q: spiky(layer(y), q)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        *((partial(NewtonLoss, spiky, curvature), (100, 6)) for curvature in CURVATURES),
        (partial(NewtonLoss, spiky), (2, 9000)),
        (layered, (100, 6)),
    ],
)
def test_the_wrapper_caps_spikes_as_on_the_cpu(use_kernel, make, shape):
    def gradients(scores, target):
        criterion, leaves = make(), [y.detach().requires_grad_() for y in scores]
        return torch.stack([torch.autograd.grad(3 * criterion(y, target), y)[0] for y in leaves]).cpu()

    scores, target = torch.randn(14, *shape).double(), torch.randn(shape).double()
    scores[12, 0, 0] = 1e-20
    with torch.device("cpu"):
        expected = gradients(scores.cpu(), target.cpu())
    use_kernel()
    assert expected[12].norm() < 10  # of 1e8
    assert_close(gradients(scores, target), expected)


@pytest.mark.parametrize("factor", [math.inf, math.nan])
def test_a_loss_scale_that_is_not_finite_leaves_the_state_alone(use_kernel, factor):
    criterion, (x, labels) = NewtonLoss(RankingLoss(), "sample_fisher"), torch.randn(2, 3, 4)
    use_kernel()
    criterion(x.requires_grad_(), labels).backward()
    before = criterion.get_extra_state()
    assert not torch.autograd.grad(criterion(x, labels) * factor, x)[0].isfinite().any()
    assert criterion.get_extra_state().equal(before)

"""Settings and devices that other machines have, imitated on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from newton_losses import InjectFisher, NewtonLoss
from newton_losses._curvature import CURVATURES
from newton_losses.diagnostics import sharpness
from newton_losses.linalg import eigh, inv_sqrtm, solve_spd, sqrtm
from newton_losses.nn import CovariancePooling, ZCAWhitening
from tests.imitation import ImitatedDevice

aten = torch.ops.aten


def stiff(y, q, mask=None):
    errors = y - q if mask is None else (y - q) * mask
    return F.pad(errors, (1, 1)).diff(n=2).square().sum(1)


def run(criterion, batches, move=lambda x: x, weights=None):
    gradients = []
    for y, *rest in batches:
        y = move(y.clone()).requires_grad_()
        value = criterion(y, *map(move, rest))
        gradients += torch.autograd.grad(value if weights is None else (value * move(weights)).sum(), y)
    return gradients


class TensorFloat32(TorchDispatchMode):
    """Rounds the factors of each float32 product to ten bits, as a GPU does at the precision "high"."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (
            func.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
            and args[-1].dtype == torch.float32
        ):
            rounded = (((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args[-2:])
            args = (*args[:-2], *rounded)
        return func(*args, **kwargs or {})


@pytest.fixture
def tf32():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    with TensorFloat32():
        yield
    torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.parametrize("method", ["eigh", "halley", "newton_schulz"])
@pytest.mark.parametrize("rank", [5, 40])
def test_roots_under_tf32(tf32, method, rank):
    X, G = torch.randn(3, 32, rank).double(), torch.randn(3, 32, 32)
    assert 1e-5 < torch.dist(X.float() @ X.float().mT, X @ X.mT) / (X @ X.mT).norm() < 1e-3
    for root, ridge in ((sqrtm, 0.0), (inv_sqrtm, 0.1)):
        A, exact = (X @ X.mT).float().requires_grad_(), (X @ X.mT).requires_grad_()
        found, expected = root(A, method=method, ridge=ridge), root(exact, ridge=ridge)
        assert (found - expected).norm() < 5e-3 * expected.norm()
        (gradient,), (wanted,) = (
            torch.autograd.grad(found, A, G),
            torch.autograd.grad(expected, exact, G.double()),
        )
        assert (gradient - wanted).norm() < 5e-3 * wanted.norm()
    twice = sqrtm(sqrtm(A, method=method), method=method).double()
    assert (torch.linalg.matrix_power(twice, 4) - A).norm() < 1e-3 * A.norm()


def test_a_matrix_that_was_formed_under_tf32_is_accepted(tf32):
    Q = torch.linalg.qr(torch.randn(16, 16)).Q
    assert_close(eigh(Q * torch.arange(16.0) @ Q.T).eigenvalues, torch.arange(16.0), atol=0.02, rtol=0)


@pytest.mark.parametrize("layer", [CovariancePooling(), CovariancePooling("newton_schulz"), ZCAWhitening(16)])
@pytest.mark.parametrize("positions", [9, 64])
def test_layers_under_tf32(tf32, layer, positions):
    x = torch.randn(4, 16, 6).double() @ torch.randn(4, 6, positions).double()
    found, expected = layer.float()(x.float()), layer.double()(x)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_running_hessian_under_tf32(tf32):
    batches = torch.randn(2, 2, 16, 32)
    found, expected = (run(NewtonLoss(stiff, "hessian"), x)[1] for x in (batches, batches.double()))
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.fixture
def to_device(monkeypatch):
    monkeypatch.setattr("newton_losses._core.precision.DEVICES_WITHOUT_FLOAT64", {"meta"})
    with ImitatedDevice(float64=False):
        with pytest.raises(TypeError, match="no float64"):
            torch.ones(2).to("meta").double()
        yield lambda x: x.to("meta")


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("damping", ["auto", 0.5])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_wrapper_without_float64(to_device, curvature, damping, reduction):
    batches = [(*torch.randn(2, 8, 6), torch.rand(8, 6) < 0.95) for _ in range(3)]
    weights = torch.rand(8) if reduction == "none" else None
    ours, on_host = (NewtonLoss(stiff, curvature, damping, reduction=reduction) for _ in range(2))
    assert_close(
        [x.cpu() for x in run(ours, batches, to_device, weights)], run(on_host, batches, weights=weights)
    )
    assert_close(ours.target(*map(to_device, batches[0])).cpu(), on_host.target(*batches[0]))


@pytest.mark.parametrize("damping", ["auto", 0.5])
def test_the_layer_without_float64(to_device, damping):
    batches, layer = torch.randn(2, 2, 8, 6), InjectFisher(damping)
    found, expected = (
        run(lambda y, q: stiff(layer(y), q).mean(), batches, move) for move in (to_device, torch.clone)
    )
    assert_close([x.cpu() for x in found], expected)


def test_solve_spd_without_float64(to_device):
    X, b = torch.randn(4, 9), torch.randn(4)
    results = []
    for move in (to_device, torch.clone):
        inputs = [move(x).requires_grad_() for x in (X @ X.T, b)]
        solution = solve_spd(*inputs)
        assert solution.device == inputs[0].device
        results.append([x.cpu() for x in (solution, *torch.autograd.grad(solution.sum(), inputs))])
    assert_close(*results)


@pytest.mark.parametrize("damping", ["auto", 0.5])
@pytest.mark.parametrize("size", [6, 1100])
def test_another_default_device_leaves_cpu_tensors_alone(damping, size):
    batches, w = torch.randn(2, 2, 4, size), torch.ones(3, requires_grad=True)
    expected = run(NewtonLoss(stiff, "hessian", damping), batches)
    with torch.device("meta"):
        criterion = NewtonLoss(stiff, "hessian", damping)
        found, state = run(criterion, batches), criterion.state_dict()
        criterion.load_state_dict(state)
        assert sharpness(lambda: w.square().sum(), [w]).item() == pytest.approx(2)
    assert_close(found, expected)


def test_sharpness_after_cudnn_has_been_given_a_precision(request):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    w = torch.ones(3, requires_grad=True)
    assert sharpness(lambda: w.square().sum(), [w]).item() == pytest.approx(2)
    assert torch.backends.cudnn.enabled

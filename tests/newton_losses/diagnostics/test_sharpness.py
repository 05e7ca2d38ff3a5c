import pytest
import torch
from torch import nn
from torch.testing import assert_close

from newton_losses.diagnostics import sharpness
from newton_losses.nn import ZCAWhitening

MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)),
    "whitened": lambda: nn.Sequential(nn.Linear(4, 4), ZCAWhitening(4), nn.Tanh()),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_dense_hessian(name):
    model, x = MODELS[name]().double(), torch.randn(20, 4, dtype=torch.float64)
    parameters = list(model.parameters())
    with torch.no_grad():
        top = sharpness(lambda: model(x).sin().mean(), model.parameters(), k=4, tolerance=1e-6)
    assert all(p.grad is None for p in parameters)

    def flat_gradient(y):
        parts = torch.autograd.grad(y, parameters, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        hessian = torch.stack(
            [flat_gradient(entry).detach() for entry in flat_gradient(model(x).sin().mean())]
        )
    assert_close(top, torch.linalg.eigvalsh(hessian).flip(0)[:4], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "curvatures",
    [
        [5.0, 5, 5, 1, 0, -50],
        [-1.0, -2, -2, -3],
        [2.0, 2, 2],
        [1.0, 0, 0, 0],
        [0.0, 0, 0],
        [1.1, *torch.linspace(-20, 1, 3000).tolist()],
    ],
)
def test_repeated_negative_and_crowded_eigenvalues(curvatures):
    c = torch.tensor(curvatures)
    w = torch.ones_like(c, requires_grad=True)
    k = min(len(c), 6) if len(c) < 10 else 1
    assert_close(sharpness(lambda: (c * w * w).sum() / 2, w, k), c.topk(k).values, rtol=1e-3, atol=1e-4)


def test_linear_losses_and_idle_parameters():
    w, unused, frozen = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True), torch.ones(1)
    assert sharpness(w.sum, [w]).item() == 0
    assert sharpness(lambda: w.square().sum(), [w, w, unused, frozen]).item() == pytest.approx(2)


def test_bad_input_is_named():
    w = torch.zeros(2, requires_grad=True)
    with pytest.raises(ValueError, match="scalar"):
        sharpness(w.square, [w])
    with pytest.raises(ValueError, match="k must be"):
        sharpness(w.sum, [w], k=3)
    with pytest.raises(ValueError, match="loss is not finite"):
        sharpness(lambda: w.log().sum(), [w])
    with pytest.raises(ValueError, match="Hessian is not finite"):
        sharpness(lambda: w.sqrt().sum(), [w])

import copy
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from newton_losses.benchmarks.speed.linalg import unrolled
from newton_losses.nn import CovariancePooling, PCADenoising, ZCAWhitening

NORMALISATIONS = {
    "zca": partial(ZCAWhitening, 8),
    "zca groups": partial(ZCAWhitening, 8, group_size=4, affine=False),
    "zca halley": partial(ZCAWhitening, 8, method="halley"),
    "iternorm": partial(ZCAWhitening, 8, method="newton_schulz", steps=5),
    "pca": partial(PCADenoising, 8, 3),
    "pca share": partial(PCADenoising, 8, 0.8),
}
EXACT = NORMALISATIONS | {
    "pooling": CovariancePooling,
    "pooling halley": partial(CovariancePooling, "halley"),
    "pooling newton_schulz": partial(CovariancePooling, "newton_schulz"),
    "isqrt-cov": partial(CovariancePooling, "newton_schulz", steps=5),
}
LAYERS = EXACT | {
    "zca power": partial(ZCAWhitening, 8, backward="power_iteration"),
    "pca power": partial(PCADenoising, 8, 3, backward="power_iteration"),
    "pooling pade": partial(CovariancePooling, backward="pade"),
    "dropcov": partial(CovariancePooling, "dropcov"),
}
HARD_INPUTS = {
    "constant channel": lambda: torch.randn(4, 8, 4, 4).index_fill(1, torch.tensor([2]), 7.0),
    "zeros": lambda: torch.zeros(4, 8, 4, 4),
    "underflow": lambda: 1e-22 * torch.randn(4, 8, 3, 3),
    "few zeros": lambda: torch.zeros(1, 8, 2, 2),
    "few samples": lambda: torch.randn(1, 8, 2, 2),
    "repeated samples": lambda: torch.randn(1, 8, 2, 1).repeat(1, 1, 1, 3),
    "one sample": lambda: torch.randn(1, 8, 1, 1),
    "half": lambda: 300 * torch.randn(4, 8, 4, 4).sign().half(),
    "few halves": lambda: 300 * torch.randn(1, 8, 2, 2).sign().half(),
    "empty": lambda: torch.zeros(0, 8, 2, 2),
}


def correlated(*shape):
    mixing = torch.randn(shape[1], shape[1], dtype=torch.float64) + 3 * torch.eye(shape[1])
    return torch.einsum("dc,nc...->nd...", mixing, torch.randn(shape, dtype=torch.float64)) + 5


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs_give_finite_outputs_and_gradients(name, kind):
    x = HARD_INPUTS[kind]().requires_grad_()
    layer = LAYERS[name]().to(x.dtype)
    for training in (True, False):
        y = layer.train(training)(x)
        y.backward(torch.randn_like(y))
        assert all(t.isfinite().all() for t in (y, x.grad, *layer.buffers()))


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("positions", [5, 16])
def test_first_and_second_derivatives(name, positions):
    layer, x = EXACT[name]().double(), correlated(3, 8, positions).requires_grad_()
    assert gradcheck(layer, x, fast_mode=True)
    assert gradgradcheck(layer, x, fast_mode=True)


@pytest.mark.parametrize("name", LAYERS)
def test_meta_tensors_and_autocast(name):
    x = torch.randn(4, 8, 3, 3, device="meta", requires_grad=True)
    LAYERS[name]().to("meta")(x).sum().backward()
    assert x.grad.is_meta
    layer, x = LAYERS[name](), torch.randn(4, 8, 3, 3)
    with torch.random.fork_rng(), torch.autocast("cpu"):
        under_autocast = layer(x)
    assert_close(under_autocast, layer(x))


@pytest.mark.parametrize("name", ["zca", "iternorm", "pca share", "pooling", "dropcov"])
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")  # raised inside torch
def test_layers_compile_without_a_graph_break(name):
    layer, x = LAYERS[name](), torch.randn(4, 8, 2, 3, requires_grad=True)
    torch.compiler.reset()
    results = []
    for model in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(model(x).sin().sum(), x))
    assert_close(*results, rtol=1e-4, atol=1e-4)  # a kernel rounds otherwise than the definition


@pytest.mark.parametrize("shape", [(50, 8), (6, 8, 9), (5, 8, 3, 4)])
def test_zca_matches_scipy_in_each_group(shape):
    x, layer = correlated(*shape), ZCAWhitening(8, group_size=4).double()
    layer.weight.data.normal_()
    layer.bias.data.normal_()
    groups = x.transpose(0, 1).reshape(2, 4, -1).numpy()
    roots = [scipy.linalg.sqrtm(np.cov(rows, bias=True) + 1e-4 * np.eye(4)) for rows in groups]
    white = torch.from_numpy(np.linalg.solve(roots, groups - groups.mean(-1, keepdims=True))).view(8, -1)
    assert_close(layer(x).transpose(0, 1).reshape(8, -1), white * layer.weight[:, None] + layer.bias[:, None])


@pytest.mark.parametrize("rank", [1, 3, 8, 0.5, 0.9])
def test_pca_matches_scikit_learn(rank):
    x = correlated(60, 8)
    standard = ((x - x.mean(0)) / x.std(0, correction=0)).numpy()
    pca = PCA(rank).fit(standard)
    expected = torch.from_numpy(pca.inverse_transform(pca.transform(standard)))
    assert_close(PCADenoising(8, rank, eps=1e-12).double()(x), expected)


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_eval_uses_the_running_statistics_and_leaves_them_still(name):
    x, layer = correlated(6, 8, 3, 3), NORMALISATIONS[name](momentum=0.5).double()
    trained = [layer(x) for _ in range(40)][-1]
    restored = NORMALISATIONS[name]().double().eval()
    restored.load_state_dict(layer.state_dict())
    assert_close(restored(x[:1]), trained[:1])
    assert_close(restored.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_memory_layout_is_kept_and_the_output_may_change_in_place(layout):
    x = torch.randn(4, 8, 3, 3).contiguous(memory_format=layout).requires_grad_()
    y = ZCAWhitening(8)(x).relu_()
    y.sum().backward()
    assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("positions", [2, 5, 8, 9, 30])
def test_pooling_matches_the_svd_and_the_published_iteration(positions):
    x = correlated(3, 8, positions)
    centred = (x - x.mean(-1, keepdim=True)) / positions**0.5
    U, S, _ = torch.linalg.svd(centred, full_matrices=False)
    rows, columns = torch.triu_indices(8, 8)
    assert_close(CovariancePooling()(x), ((U * S[:, None]) @ U.mT)[:, rows, columns])
    published = unrolled(centred @ centred.mT, "newton_schulz", 5)
    assert_close(CovariancePooling("newton_schulz", steps=5)(x), published[:, rows, columns])


@pytest.mark.parametrize(
    ("method", "steps"), [("eigh", None), ("halley", None), ("halley", 8), ("newton_schulz", None)]
)
@pytest.mark.parametrize("positions", [20, 80])
def test_float32_pooling_gradient_of_low_rank_features(method, steps, positions):
    x = (torch.randn(4, 32, 8) @ torch.randn(4, 8, positions)).requires_grad_()
    G = torch.randn(4, 32 * 33 // 2)
    (actual,) = torch.autograd.grad(CovariancePooling(method, steps=steps)(x), x, G)
    U, S, _ = torch.linalg.svd((x - x.mean(-1, keepdim=True)).double() / positions**0.5, full_matrices=False)
    root = (U[..., :8] * S[:, None, :8]) @ U[..., :8].mT
    (expected,) = torch.autograd.grad(root[:, *torch.triu_indices(32, 32)], x, G.double())
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_dropcov_drops_whole_channels_in_training_only():
    x, layer = torch.randn(200, 16, 10), CovariancePooling("dropcov")
    x = x - 0.95 * x.mean(1, keepdim=True)  # weak row sums disagree with the attention, so channels drop
    rows, columns = torch.triu_indices(16, 16)
    dropped = layer(x)
    kept = dropped[:, rows == columns] != 0
    assert 0.05 < kept.float().mean() < 1
    assert torch.equal(dropped != 0, kept[:, rows] & kept[:, columns])
    assert torch.autograd.grad(dropped.sum(), layer.attention)[0].any()
    assert_close(layer.eval()(x)[0], x[0].cov(correction=0)[rows, columns])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("positions", [3, 16])
@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_scaler_and_not_the_statistics(name, positions, fault):
    layer, scaler = LAYERS[name](), torch.amp.GradScaler("cpu", init_scale=4.0)
    layer(torch.randn(4, 8, positions))
    before, gain = copy.deepcopy(layer.state_dict()), torch.ones((), requires_grad=True)
    x = (gain * torch.randn(4, 8, positions)).half()
    x[1, 2, 0] += fault
    y = layer(x)
    scaler.scale(y.float().square().mean()).backward()
    scaler.step(torch.optim.SGD([gain], 1.0))
    scaler.update()
    assert not y[1].isfinite().all()
    assert (scaler.get_scale(), gain.item()) == (2, 1)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["eigh", "halley", "newton_schulz"])
@given(exponents=st.lists(st.integers(-4, 4), min_size=8, max_size=8), seed=st.integers(0, 2**16))
def test_whitening_channels_of_any_scale(method, exponents, seed):
    torch.manual_seed(seed)
    x = (correlated(200, 8) * 10.0 ** torch.tensor(exponents)).float()
    centred = (x.double() - x.double().mean(0)).numpy()
    U, S, Vt = np.linalg.svd(centred / 200**0.5, full_matrices=False)
    expected = torch.from_numpy(U * (200**0.5 * S / np.sqrt(S**2 + 1e-4)) @ Vt).float()
    layer = ZCAWhitening(8, method=method)
    for training in (True, False):
        assert (layer.train(training)(x) - expected).norm() < 0.01 * expected.norm() + 1e-3


@pytest.mark.parametrize("method", ["eigh", "halley"])
@pytest.mark.parametrize("positions", [6, 40])
@given(exponents=st.lists(st.integers(-4, 4), min_size=8, max_size=8), seed=st.integers(0, 2**16))
def test_pooling_channels_of_any_scale(method, positions, exponents, seed):
    torch.manual_seed(seed)
    scales = 10.0 ** torch.tensor(exponents).unsqueeze(1)
    x = torch.randn(1, 8, positions) * scales
    U, S, _ = torch.linalg.svd((x - x.mean(-1, keepdim=True)).double() / positions**0.5, full_matrices=False)
    rows, columns = torch.triu_indices(8, 8)
    errors = CovariancePooling(method)(x) - ((U * S[:, None]) @ U.mT)[:, rows, columns]
    assert (errors.abs() < 0.02 * (scales * scales.T).sqrt()[rows, columns] + 1e-7 * scales.max()).all()


def test_one_large_channel_leaves_the_others_gradient_right():
    x, G = correlated(200, 8) * torch.tensor([1e4] + [1.0] * 7), torch.randn(200, 8)
    found, expected = (
        torch.autograd.grad(
            ZCAWhitening(8).to(dtype)(leaf := x.to(dtype).requires_grad_()), leaf, G.to(dtype)
        )[0]
        for dtype in (torch.float32, torch.float64)
    )
    assert ((found - expected).norm(dim=0) < 0.01 * expected.norm(dim=0)).all()


@pytest.mark.parametrize("batch", [2, 8, 32, 64, 400])
def test_evaluation_agrees_with_training_at_any_batch_size(batch):
    layer, x = ZCAWhitening(32, momentum=None, affine=False).double(), correlated(4000, 32)
    trained = torch.cat([layer(part) for part in x.split(batch)[:300]])
    assert layer.eval()(x).std() == pytest.approx(trained.std().item(), rel=0.05)


@pytest.mark.parametrize("name", ["zca", "pca"])
def test_a_small_last_batch_does_no_harm(name):
    layer, x = NORMALISATIONS[name](affine=False).double(), correlated(4000, 8)
    for part in x.split(200):
        layer(part)
    before = layer.eval()(x)
    layer.train()(x[:4])
    assert layer.eval()(x).var(0).mean() == pytest.approx(before.var(0).mean().item(), rel=0.15)


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_update_bn_gives_the_statistics_of_the_whole_loader(name):
    layer, x = NORMALISATIONS[name]().double(), correlated(600, 8)
    layer(100 * x + 7)
    torch.optim.swa_utils.update_bn(x.split(100), layer.eval())
    assert (layer.momentum, layer.training) == (0.1, False)
    assert_close(layer(x), NORMALISATIONS[name]().double()(x))


@pytest.mark.parametrize("batch", [2, 16, 64, 320])
def test_a_perceptron_learns_digits_as_with_batch_norm(batch):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))

    def scores(normalisation):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 32), normalisation(32), nn.ReLU(), nn.Linear(32, 10))
        optimizer, x = torch.optim.Adam(model.parameters(), 3e-3), images.float() / 16
        for rows in torch.randint(1200, (300, batch)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
            optimizer.step()
        logits = model.eval()(x[1200:]).detach()
        return (logits.argmax(1) == labels[1200:]).double().mean(), nn.functional.cross_entropy(
            logits, labels[1200:]
        )

    ours, batch_norm = scores(ZCAWhitening), scores(nn.BatchNorm1d)
    assert ours[0] > batch_norm[0] - 0.02
    assert ours[1] < 1.5 * batch_norm[1]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: ZCAWhitening(8, group_size=3), "divide"),
        (lambda: ZCAWhitening(8, eps=0), "eps"),
        (lambda: ZCAWhitening(8, shrinkage=2), "shrinkage"),
        (lambda: ZCAWhitening(8, method="svd"), "method"),
        (lambda: ZCAWhitening(8)(torch.ones(2, 4, 2)), "shape"),
        (lambda: PCADenoising(8, 9), "rank"),
        (lambda: PCADenoising(8, 2.0), "rank"),
        (lambda: CovariancePooling("dropcov", steps=2), "steps"),
        (lambda: CovariancePooling()(torch.ones(2, 4)), "shape"),
    ],
)
def test_bad_arguments_are_named(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()

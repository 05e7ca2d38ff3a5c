"""Each CPU kernel gives what its definition in torch gives."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from newton_losses.diagnostics import spectral_anisotropy, spectral_flatness
from newton_losses.linalg import _kernels, eigh, inv_sqrtm, solve_spd, sqrtm
from newton_losses.nn import PCADenoising, ZCAWhitening

TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-11}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)
# Around the widths of a vector and of a product's tiles, alone and in SIMD lanes.
every_shape = pytest.mark.parametrize(
    "shape", [(1, 1), (9, 3, 3), (8, 8), (2, 3, 17, 17), (1, 33, 33), (5, 50, 50), (128, 128)]
)


@pytest.fixture
def both_ways(monkeypatch):
    """Runs a function with the kernels and without, and checks that the named ones answered."""

    def run(function, *names):
        answered = set()

        def record(name, kernel, *args):
            if (found := kernel(*args)) is not None:
                answered.add(name)
            return found

        with monkeypatch.context() as patch:
            for name in names:
                module, attribute = name.split(".")
                module = _kernels.kernels(module)
                patch.setattr(module, attribute, partial(record, name, getattr(module, attribute)))
            found = function()
            assert answered == set(names)
            answered.clear()
            patch.setattr(_kernels, "is_concrete", lambda x: False)
            expected = function()
            assert not answered
        return found, expected

    return run


def assert_near(found, expected, tolerance=None):
    """Beside the largest entry of each tensor, or 1."""
    for ours, wanted in zip(found, expected, strict=True):
        bound = (tolerance or TOLERANCES.get(wanted.dtype, 0)) * max(wanted.abs().max().item(), 1)
        assert_close(ours, wanted, rtol=0, atol=bound)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    cotangent = torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape)
    return y, *torch.autograd.grad(y, inputs, cotangent)


def spd(shape, dtype):
    """With distinct eigenvalues, and as asymmetric as rounding leaves it."""
    basis = torch.linalg.qr(torch.randn(shape, dtype=dtype)).Q
    return basis * torch.linspace(0.5, 4, shape[-1], dtype=dtype) @ basis.mT


@both_dtypes
@every_shape
@pytest.mark.parametrize("root", [sqrtm, inv_sqrtm])
@pytest.mark.parametrize(
    ("method", "steps", "names"),
    [
        ("eigh", None, ["decompose.decompose", "bases.assemble", "bases.weigh_in_basis"]),
        ("halley", None, ["iteration.iterate"]),
        ("newton_schulz", None, ["iteration.iterate"]),
        ("halley", 2, ["iteration.iterate"]),
        ("halley", 6, ["iteration.iterate", "diagonal.run_in_basis"]),
        ("newton_schulz", 1, ["iteration.iterate"]),
        ("newton_schulz", 5, ["iteration.iterate"]),
        ("newton_schulz", 10, ["iteration.iterate", "diagonal.run_in_basis"]),
    ],
)
def test_roots(both_ways, dtype, shape, root, method, steps, names):
    step = partial(with_gradients, partial(root, method=method, steps=steps), spd(shape, dtype).mT)
    assert_near(*both_ways(step, *names))


@pytest.mark.parametrize("method", ["halley", "newton_schulz"])
@pytest.mark.parametrize("steps", [None, 5])
def test_iterations_on_singular_matrices(both_ways, method, steps):
    X = torch.randn(6, 12, 4, dtype=torch.float64)
    step = partial(with_gradients, partial(sqrtm, method=method, steps=steps), X @ X.mT)
    assert_near(*both_ways(step, "iteration.iterate"), tolerance=1e-7)


@both_dtypes
@every_shape
@pytest.mark.parametrize("tied", [False, True])
def test_eigh(both_ways, dtype, shape, tied):
    def top_half(A):
        values, vectors = eigh(A)
        top = vectors[..., shape[-1] // 2 :]
        return top @ top.mT + (values.sum(-1)[..., None, None] if tied else values.unsqueeze(-1))

    A = spd(shape, dtype)
    if tied:
        vectors = eigh(A).eigenvectors
        A = vectors * (1 + (torch.arange(shape[-1]) >= shape[-1] // 2)) @ vectors.mT
    assert_near(*both_ways(partial(with_gradients, top_half, A), "bases.eigh_gradient"))


@both_dtypes
@every_shape
@pytest.mark.parametrize("function", [spectral_flatness, spectral_anisotropy])
def test_flatness(both_ways, dtype, shape, function):
    assert_near(*both_ways(partial(with_gradients, function, spd(shape, dtype)), "flatness.log_flatness"))


@both_dtypes
@every_shape
@pytest.mark.parametrize("columns", [1, 3])
def test_solves(both_ways, dtype, shape, columns):
    A, B = spd(shape, dtype).mT, torch.randn(*shape[:-1], columns, dtype=dtype)
    names = ["cholesky.factorise", "cholesky.substitute"] + ["cholesky.matrix_gradient"] * (columns == 1)
    assert_near(*both_ways(partial(with_gradients, partial(solve_spd, damping=0.5), A, B), *names))


FAULTS = {
    "not finite": lambda A: A[0, 2].fill_(torch.inf),
    "not symmetric": lambda A: A[2, 0].add_(0.01),
    "definite": lambda A: A.neg_(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize(
    "function",
    [
        sqrtm,
        partial(sqrtm, method="halley"),
        partial(sqrtm, method="newton_schulz", steps=5),
        partial(solve_spd, b=torch.ones(3)),
    ],
)
def test_one_bad_matrix_is_named(function, count, fault):
    A = spd((count, 3, 3), torch.float64)
    FAULTS[fault](A[-1])
    with pytest.raises(ValueError, match=fault):
        function(A)


LAYERS = {
    "zca": partial(ZCAWhitening, 18),
    "zca groups": partial(ZCAWhitening, 18, group_size=6, momentum=None, shrinkage=0.3),
    "zca alone": partial(ZCAWhitening, 18, group_size=1, momentum=0),
    "pca": partial(PCADenoising, 18, 5),
    "pca share": partial(PCADenoising, 18, 0.8, momentum=0.6),
}


@both_dtypes
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(40, 18), (300, 18), (50, 18, 3), (3, 18, 13, 11), (30, 18, 1, 1)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_normalisations(both_ways, dtype, name, shape, channels_last):
    fresh, spreads = LAYERS[name]().to(dtype), torch.logspace(0, 1, 18, dtype=dtype)
    mixing = torch.linalg.qr(torch.randn(18, 18, dtype=dtype)).Q * spreads
    batches = [torch.randn(shape, dtype=dtype).movedim(1, -1) @ mixing.T + shift for shift in (0, 3, 20)]
    batches = [x.movedim(-1, 1) if channels_last else x.movedim(-1, 1).contiguous() for x in batches]
    affine = torch.randn(2, 18, dtype=dtype)

    def train():
        layer = copy.deepcopy(fresh)

        def forward(x, weight, bias):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

        results = [part for x in batches for part in with_gradients(forward, x, *affine)]
        assert results[0].movedim(1, -1).is_contiguous() if channels_last else results[0].is_contiguous()
        return *results, *filter(torch.numel, layer.buffers())

    assert_near(*both_ways(train, "normalisation.normalise"))


@pytest.mark.parametrize("name", ["zca", "pca"])
def test_a_penalty_on_the_gradient_reaches_the_parameters_and_tracks_no_batch_twice(both_ways, name):
    x = torch.randn(60, 18, dtype=torch.float64, requires_grad=True)

    def step():
        layer = LAYERS[name]().double()
        inputs = x, *layer.parameters()
        gradients = torch.autograd.grad(layer(layer(x).tanh()).sin().sum(), inputs, create_graph=True)
        return *torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs), *filter(
            torch.numel, layer.buffers()
        )

    assert_near(*both_ways(step, "normalisation.normalise"), tolerance=1e-9)


def test_a_subclass_keeps_its_own_whitening():
    class Doubled(ZCAWhitening):
        def whitening_matrix(self, covariance):
            return 2 * super().whitening_matrix(covariance)

    x = torch.randn(100, 4)
    assert_close(Doubled(4)(x), 2 * ZCAWhitening(4)(x))


@pytest.mark.parametrize(
    "function",
    [
        sqrtm,
        partial(inv_sqrtm, method="newton_schulz", steps=5),
        lambda A: eigh(A).eigenvectors.square(),
        lambda A: solve_spd(A, A[..., 0]),
        lambda A: ZCAWhitening(3).double()(A),
    ],
)
def test_a_backward_pass_under_vmap(function):
    A = spd((5, 3, 3), torch.float64).requires_grad_()
    y = function(A)
    cotangents = torch.randn(2, *y.shape, dtype=y.dtype)
    expected = torch.stack([torch.autograd.grad(y, A, G, retain_graph=True)[0] for G in cotangents])
    assert_close(
        torch.vmap(lambda G: torch.autograd.grad(y, A, G, retain_graph=True)[0])(cotangents), expected
    )


@pytest.mark.parametrize("layer", [partial(ZCAWhitening, 12, group_size=4), partial(PCADenoising, 12, 5)])
def test_two_threads_equal_one(layer):
    x, before, results = torch.randn(90, 12, 9, 9, dtype=torch.float64), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(with_gradients(layer().double(), x))
    finally:
        torch.set_num_threads(before)
    assert_near(*results)

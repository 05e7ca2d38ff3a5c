from functools import partial

import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from newton_losses.benchmarks.speed.linalg import unrolled
from newton_losses.benchmarks.speed.memory import peak_bytes
from newton_losses.linalg import inv_sqrtm, sqrtm

METHODS = ["eigh", "halley", "newton_schulz"]
every_method = pytest.mark.parametrize("method", METHODS)
both_roots = pytest.mark.parametrize("root", [sqrtm, inv_sqrtm])


def with_spectrum(values, batch=()):
    values = torch.as_tensor(values, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(*batch, len(values), len(values), dtype=torch.float64)).Q
    return (basis * values) @ basis.mT


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@every_method
@pytest.mark.parametrize("digits", [0, 4, 10])
def test_roots_match_scipy(method, digits):
    A = with_spectrum(torch.logspace(0, -digits, 40))
    expected = torch.from_numpy(scipy.linalg.sqrtm(A.numpy()))
    assert error(sqrtm(A, method=method), expected) < 1e-10
    assert error(inv_sqrtm(A, method=method), expected.inverse()) < 1e-14 * 10**digits


@every_method
def test_float32_error_at_the_benchmark_size(method):
    A = with_spectrum(torch.logspace(0, -4, 256))
    assert error(sqrtm(A.float(), method=method), sqrtm(A)) < 2e-5


@given(st.integers(1, 12), st.integers(-15, 15), st.sampled_from(METHODS), st.integers(0, 99))
def test_roots_invert_the_square_at_any_scale(n, exponent, method, seed):
    torch.manual_seed(seed)
    R = with_spectrum(torch.rand(n) + 0.1, (2, 3)) * 10.0**exponent
    A = (R @ R).float()
    assert error(sqrtm(A, method=method), R) < 1e-5
    assert error(inv_sqrtm(A, method=method), R.inverse()) < 1e-4


@both_roots
@every_method
@pytest.mark.parametrize("values", [[1, 1, 1], [1, 1, 3], [0.1, 1, 3]])
def test_first_and_second_derivatives_at_ties(root, method, values):
    A = with_spectrum(values).requires_grad_()
    assert gradcheck(partial(root, method=method), A)
    assert gradgradcheck(partial(root, method=method), A, fast_mode=True)


@every_method
@pytest.mark.parametrize("noise", [0.0, 1e-7])
def test_gradient_at_the_identity(method, noise):
    A = (torch.eye(3) + noise * torch.randn(3, 3)).requires_grad_()
    sqrtm(A, method=method)[0, 1].backward()
    assert_close(A.grad, torch.tensor([[0, 0.25, 0], [0.25, 0, 0], [0, 0, 0]]))


@every_method
def test_singular_matrices(method):
    v = torch.tensor([1.0, 2.0, 2.0])
    A = torch.stack([v.outer(v), torch.zeros(3, 3)]).requires_grad_()
    R = sqrtm(A, method=method)
    assert_close(R, A / 3, rtol=0, atol=1e-6 if method == "eigh" else 3e-3)
    assert torch.autograd.grad(R.sum(), A)[0].isfinite().all()
    assert inv_sqrtm(A, method=method, ridge=1e-12).isfinite().all()
    for singular in A:
        with pytest.raises(ValueError, match="singular"):
            inv_sqrtm(singular, method=method)


def test_gradient_is_exact_among_matrices_of_equal_rank():
    X = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda X: sqrtm(X @ X.T), X)


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
def test_narrow_dtypes_and_autocast(method, dtype):
    with torch.autocast("cpu"):
        R = sqrtm(torch.tensor([[5, 4], [4, 5]], dtype=dtype), method=method)
    assert_close(R, torch.tensor([[2.0, 1], [1, 2]], dtype=dtype if dtype.is_floating_point else None))


@both_roots
@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("steps", [1, 2, 5, 10])
def test_fixed_steps_are_the_published_iteration(root, method, steps):
    A = with_spectrum(torch.logspace(1, -3, 6), (2,)).requires_grad_()
    G = torch.randn_like(A)
    ours = root(A, method=method, steps=steps)
    published = unrolled((A + A.mT) / 2, method, steps, inverse=root is inv_sqrtm)
    assert_close(ours, published)
    assert_close(torch.autograd.grad(ours, A, G), torch.autograd.grad(published, A, G))


def test_a_few_newton_schulz_steps_check_their_input_under_vmap():
    root = torch.vmap(partial(sqrtm, method="newton_schulz", steps=5))
    assert not root(torch.zeros(2, 3, 3)).any()
    with pytest.raises(ValueError, match="indefinite"):
        root(torch.tensor([[[1.0, 0], [0, -0.1]]]))


def test_halley_steps_follow_their_closed_form():
    values = torch.logspace(0, -6, 7, dtype=torch.float64)
    expected = values.sqrt() * (3**4 * (values / values.sum()).sqrt().atanh()).tanh()
    assert_close(sqrtm(values.diag(), method="halley", steps=4).diag(), expected)


@pytest.mark.parametrize("method", METHODS[1:])
def test_tolerance_bounds_each_eigenvalue(method):
    values = torch.logspace(0, -8, 30, dtype=torch.float64)
    ratios = sqrtm(values.diag(), method=method, tolerance=1e-2).diag() / values.sqrt()
    assert 1e-12 < (ratios - 1).abs().max() <= 1e-2


def test_halley_memory_does_not_grow_with_the_steps():
    A = with_spectrum(torch.linspace(1, 2, 64)).requires_grad_()
    many, few = (peak_bytes(lambda k=k: sqrtm(A, method="halley", steps=k).sum().backward()) for k in (32, 4))
    assert 0 < many < few + A.nbytes


@both_roots
@every_method
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[1, 0], [0, torch.nan]], "not finite"),
        ([[1, torch.inf], [0, 1]], "not finite"),
        ([[1, 0, 0], [0, 1, 0]], "square"),
        ([1, 2], "square"),
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1, 0], [0, -0.01]], "indefinite"),
        ([[0, 1], [1, 0]], "indefinite"),
        ([[-1, 0], [0, -1]], "indefinite"),
    ],
)
def test_bad_matrices_are_named(root, method, rows, cause):
    with pytest.raises(ValueError, match=cause):
        root(torch.tensor(rows), method=method)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "svd"},
        {"steps": 5},
        {"ridge": -1.0},
        {"steps": 0, "method": "halley"},
        {"tolerance": 0.0, "method": "halley"},
        {"backward": "taylor", "method": "halley"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sqrtm(torch.eye(2), **options)


@both_roots
@every_method
def test_vmap_meta_and_empty_batches(root, method):
    A = with_spectrum([1, 1, 2], (4,)).requires_grad_()
    expected = torch.autograd.grad(root(A, method=method).sin().sum(), A)[0]
    assert_close(torch.vmap(torch.func.grad(lambda A: root(A, method=method).sin().sum()))(A), expected)
    for other in (A.to("meta"), A[:0]):
        gradient = torch.autograd.grad(root(other, method=method).sum(), other)[0]
        assert (gradient.shape, gradient.device) == (other.shape, other.device)


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")  # raised inside torch
def test_compiled_roots_agree_and_still_check_their_input(method):
    A = with_spectrum([1, 1, 2], (4,)).requires_grad_()
    root = partial(inv_sqrtm, method=method)
    compiled = torch.compile(root, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(A).sin().sum(), A), torch.autograd.grad(root(A).sin().sum(), A))
    with pytest.raises(ValueError, match="indefinite"):
        compiled((-A).detach().requires_grad_())

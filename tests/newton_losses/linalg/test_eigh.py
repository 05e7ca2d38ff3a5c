import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from newton_losses.linalg import eigh, inv_sqrtm

BACKWARDS = ["exact", "power_iteration", "taylor", "pade"]


def coupling(values, backward):
    """The entries F[i, j] for the two eigenvalues, read from the gradients of two eigenvector entries."""
    A = torch.tensor(values, dtype=torch.float64).diag().requires_grad_()
    V = eigh(A, backward=backward).eigenvectors
    pairs = [(0, 1), (1, 0)]
    return [
        2 * torch.autograd.grad(V[i, j] * V[j, j], A, retain_graph=True)[0][0, 1].item() for i, j in pairs
    ]


@pytest.mark.parametrize("backward", ["exact", "pade"])
def test_derivatives_of_an_indefinite_matrix(backward):
    X = torch.randn(2, 4, 4, dtype=torch.float64)
    A = (X + X.mT).requires_grad_()

    def sign_free(A):
        values, vectors = eigh(A, backward=backward)
        return values, vectors.square()

    assert_close(eigh(A).eigenvalues, torch.linalg.eigvalsh(A))
    assert gradcheck(sign_free, A)
    assert gradgradcheck(sign_free, A, fast_mode=True)


@pytest.mark.parametrize("noise", [0.0, 1e-7])
def test_top_eigenvector_beside_a_tie(noise):
    A = (torch.tensor([1.0, 1.0, 3.0]).diag() + noise * torch.randn(3, 3)).requires_grad_()
    eigh(A).eigenvectors[:, -1].sum().square().backward()
    assert_close(A.grad, torch.tensor([[0, 0, 0.5], [0, 0, 0.5], [0.5, 0.5, 0]]))


def projector_gradient(A, count, G):
    A = A.detach().requires_grad_()
    top = eigh(A).eigenvectors[..., -count:]
    return torch.autograd.grad(top @ top.mT, A, G)[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize("batch", [1, 8])
@given(low=st.integers(2, 64), high=st.integers(2, 64), seed=st.integers(0, 2**16))
def test_the_gradient_of_an_eigenspace_with_many_ties(dtype, tolerance, batch, low, high, seed):
    torch.manual_seed(seed)
    Q, G = (
        torch.linalg.qr(torch.randn(low + high, low + high).double()).Q,
        torch.randn(low + high, low + high),
    )
    P = Q[:, low:] @ Q[:, low:].T
    across = P @ (G.double() + G.T) / 2 @ (torch.eye(len(P)) - P) / (3 - 1)
    A = (Q * torch.tensor([1.0] * low + [3.0] * high)).to(dtype) @ Q.T.to(dtype)
    found = projector_gradient(A.expand(batch, -1, -1), high, G.to(dtype).expand(batch, -1, -1))[0]
    assert (found - across - across.T).norm() < tolerance * across.norm()


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 2**-13), (torch.float64, 2**-40)])
@pytest.mark.parametrize("largest", [0.5, -1e3])
def test_close_but_distinct_eigenvalues_keep_their_gradient(dtype, gap, largest):
    A = torch.tensor([largest, 1.0, 1 + gap * abs(largest)], dtype=dtype).diag()
    found = projector_gradient(A, 1, torch.ones(3, 3, dtype=dtype))
    assert found[1, 2].item() == pytest.approx(1 / (gap * abs(largest)), rel=1e-3)


def test_small_eigenvalues_beside_a_huge_one_keep_their_gradient():
    A = torch.tensor([1.0, 2.0, 1e8]).diag()
    assert projector_gradient(A, 2, torch.ones(3, 3))[0, 1] == 1


@pytest.mark.parametrize("ratio", [0.0, 0.5, 0.99, 1 - 1e-12])
def test_series_have_their_published_lengths(ratio):
    def series(terms):
        return sum(ratio**k for k in range(terms)) / 2

    assert coupling([2 * ratio, 2], "power_iteration") == pytest.approx([series(19), -series(18)])
    assert coupling([2 * ratio, 2], "taylor") == pytest.approx([series(101), -series(101)])


def test_pade_is_capped_at_a_tie():
    cap = 1 / ((3 + 2**0.5 / 2) * torch.finfo(torch.float64).eps)
    assert coupling([1, 1], "pade") == pytest.approx([cap, -cap])


def test_power_iteration_equals_autograd_through_the_deflation_loop():
    X = torch.randn(4, 12, dtype=torch.float64)
    A, G = (X @ X.T).requires_grad_(), torch.randn(4, 4, dtype=torch.float64)
    V = eigh(A, backward="power_iteration").eigenvectors
    remaining, columns = (A + A.T) / 2, []
    for v in V.detach().T.flip(0):
        for _ in range(19):
            v = torch.nn.functional.normalize(remaining @ v, dim=0)
        remaining = remaining - remaining @ v.outer(v)
        columns.insert(0, v)
    assert_close(torch.autograd.grad(V, A, G), torch.autograd.grad(torch.stack(columns, 1), A, G))


@pytest.mark.parametrize(("backward", "size"), [("exact", -0.25), ("power_iteration", 0.5)])
def test_power_iteration_is_biased_at_the_identity(backward, size):
    A = torch.eye(2, requires_grad=True)
    inv_sqrtm(A, backward=backward)[0, 1].backward()
    assert A.grad[0, 1].item() == pytest.approx(size, rel=1e-4)


@pytest.mark.parametrize("backward", BACKWARDS)
def test_gradients_are_finite_at_ties_under_vmap_and_on_meta(backward):
    def loss(A):
        return eigh(A, backward=backward).eigenvectors.cumsum(-1).square().sum()

    A = torch.stack([torch.zeros(3, 3), torch.eye(3), torch.ones(3, 3)])
    assert torch.vmap(torch.func.grad(loss))(A).isfinite().all()
    assert torch.func.grad(loss)(A.to("meta")).is_meta


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="backward must be one of"):
        eigh(torch.eye(2), backward="svd")
    with pytest.raises(ValueError, match="indefinite"):
        eigh(-torch.eye(2), backward="taylor")
    with pytest.raises(ValueError, match="not symmetric"):
        eigh(torch.ones(2, 2).triu())
    with pytest.raises(TypeError, match="real"):
        eigh(torch.eye(2, dtype=torch.complex64))


STRUCTURES = {
    "dense": lambda X: X,
    "zero": lambda X: 0 * X,
    "sparse": lambda X: (X > 1.2).double(),
    "clustered": lambda X: torch.eye(X.shape[-1]) + 1e-7 * X,
    "rank one": lambda X: X[..., :1] * X[..., :1].mT,
    "graded": lambda X: X * (g := torch.logspace(0, -12, X.shape[-1])) * g[:, None],
    "graded upwards": lambda X: X * (g := torch.logspace(-12, 0, X.shape[-1])) * g[:, None],
}


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(count=st.integers(4, 19), n=st.integers(1, 40), exponent=st.integers(-25, 25))
def test_batches_of_small_matrices_match_lapack(structure, dtype, count, n, exponent):
    X = STRUCTURES[structure](torch.randn(count, n, n, dtype=torch.float64))
    A = ((X + X.mT) * 10.0**exponent).to(dtype).mT
    values, vectors = (part.double() for part in eigh(A))
    A, bound = A.double(), 60 * torch.finfo(dtype).eps
    expected = torch.linalg.eigvalsh(A)
    size = expected.abs().amax(-1)
    assert ((values - expected).abs().amax(-1) <= bound * size).all()
    assert ((A @ vectors - vectors * values[:, None]).abs().amax((1, 2)) <= bound * size).all()
    assert (vectors.mT @ vectors - torch.eye(n)).abs().max() <= bound


def test_a_matrix_is_not_affected_by_its_neighbours_or_by_other_threads():
    X = torch.randn(16, 12, 12)
    A = X + X.mT
    with ThreadPoolExecutor(4) as pool:
        parts = [result.eigenvectors for result in pool.map(eigh, A.chunk(4))]
    assert torch.equal(torch.cat(parts), eigh(A).eigenvectors)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_large_batches_are_threaded_and_survive_a_fork():
    script = """
import numpy, sys, torch
from newton_losses.linalg import eigh
assert "numba" not in sys.modules
torch.set_num_threads(2)
A = torch.from_numpy(numpy.eye(128) * numpy.arange(20.0).reshape(20, 1, 1))
def spectra(_): return eigh(A).eigenvalues[:, 0].tolist()
with torch.inference_mode():
    assert spectra(0) == list(range(20))
loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=spectra, multiprocessing_context="fork")
assert list(loader) == [list(range(20))]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

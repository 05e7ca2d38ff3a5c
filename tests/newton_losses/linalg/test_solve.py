import numpy as np
import pytest
import scipy.linalg
import torch

from newton_losses.linalg import solve_spd
from newton_losses.linalg._krylov import lanczos


def spd(*shape):
    factor = torch.randn(*shape, shape[-1], dtype=torch.float64)
    return factor @ factor.mT + 0.1 * torch.eye(shape[-1])


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 4, 3), (4, 3)])
def test_solutions_equal_numpy(shape):
    A, b = spd(2, 4), torch.randn(shape, dtype=torch.float64)
    columns = b[..., None] if shape[-1] == 4 else b
    expected = np.linalg.solve(A.numpy() + 0.5 * np.eye(4), columns.numpy())
    np.testing.assert_allclose(solve_spd(A, b, damping=0.5), expected[..., 0] if shape[-1] == 4 else expected)


def test_float32_input_is_solved_to_float32_precision():
    A, b = torch.tensor(scipy.linalg.hilbert(5), dtype=torch.float32), torch.ones(5)
    x = solve_spd(A, b)
    assert x.dtype == torch.float32
    np.testing.assert_allclose(x, np.linalg.solve(A.double(), b.double()), rtol=1e-6)


@pytest.mark.parametrize(("batch", "shape"), [((), (3,)), ((2,), (3,)), ((), (2, 3, 2))])
def test_derivatives(batch, shape):
    inputs = spd(*batch, 3).requires_grad_(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(solve_spd, inputs)
    assert torch.autograd.gradgradcheck(solve_spd, inputs)


def test_compiled_and_meta_solves():
    A, b = spd(2, 3).requires_grad_(), torch.randn(2, 3, dtype=torch.float64)
    compiled = torch.compile(solve_spd, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(solve(A, b).sum(), A) for solve in (compiled, solve_spd))
    )
    assert solve_spd(A.to("meta"), b.to("meta")).is_meta


@pytest.mark.parametrize(
    ("A", "b", "message"),
    [
        (-torch.eye(2), torch.ones(2), "not positive definite"),
        (torch.ones(2, 3), torch.ones(2), "square"),
        (torch.eye(2), torch.ones(3), "does not fit"),
        (torch.tensor([[2.0, 1.0], [0.0, 2.0]]), torch.ones(2), "symmetric"),
        (torch.eye(2) * torch.nan, torch.ones(2), "finite"),
    ],
)
def test_bad_input_is_named(A, b, message):
    with pytest.raises(ValueError, match=message):
        solve_spd(A, b)


def test_lanczos_finds_the_spectrum_and_survives_an_ended_space():
    A = spd(6)
    start = torch.stack([torch.randn(6).double(), torch.linalg.eigh(A)[1][:, 0], torch.zeros(6).double()])
    basis, tridiagonal = lanczos(lambda rows: rows @ A, start, 10)
    torch.testing.assert_close(basis @ A @ basis.mT, tridiagonal)
    torch.testing.assert_close(torch.linalg.eigvalsh(tridiagonal[0]), torch.linalg.eigvalsh(A))
    assert not basis[1, 1:].any()
    assert not basis[2].any()

"""Off the CPU, no call of torch's eigensolver gets more matrices than cuSOLVER takes."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from newton_losses.diagnostics import spectral_flatness
from newton_losses.linalg import eigh, sqrtm
from newton_losses.linalg._krylov import expand_by_products
from newton_losses.linalg._torch_eigh import torch_eigh, torch_eigvalsh


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that torch's solvers are given."""
    sizes = []

    def record(solve, A):
        sizes.append(A.shape[:-2].numel())
        return solve(A)

    for name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(torch.linalg, name, partial(record, getattr(torch.linalg, name)))
    return sizes


def test_large_batches_are_split_on_another_device(batches):
    A = torch.empty(2, 20_000, 3, 3, device="meta")
    values, vectors = torch_eigh(A)
    assert (values.shape, vectors.shape, torch_eigvalsh(A).shape) == (A.shape[:-1], A.shape, A.shape[:-1])
    assert sum(batches) == 80_000
    assert max(batches) < 30_000


def expand_rows(A):
    expansion = expand_by_products(
        lambda rows: (A @ rows[..., None])[..., 0], A[:, 0], torch.exp, steps=3, tolerance=0.0
    )
    return expansion.scaled(expansion.eigenvalues.reciprocal())


@pytest.mark.parametrize("function", [sqrtm, lambda A: eigh(A)[1].abs(), spectral_flatness, expand_rows])
def test_split_batches_give_the_same_results(monkeypatch, batches, function):
    X = torch.randn(11, 3, 9, dtype=torch.float64)
    expected = function(X @ X.mT)
    batches.clear()
    monkeypatch.setattr("newton_losses.linalg._torch_eigh._LARGEST_BATCH", 4)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_close(function(X @ X.mT), expected)
    assert set(batches) == {3, 4}

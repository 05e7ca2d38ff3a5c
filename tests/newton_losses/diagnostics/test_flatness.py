import pytest
import scipy.stats
import torch
from torch.autograd import gradcheck, gradgradcheck

from newton_losses.diagnostics import spectral_anisotropy, spectral_flatness


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_flatness_is_the_ratio_of_means(scale):
    values = torch.logspace(0, -12, 9, dtype=torch.float64)
    expected = scipy.stats.gmean(values.numpy()) / values.numpy().mean()
    assert spectral_flatness(scale * values.diag()).item() == pytest.approx(expected, rel=1e-12)


def test_anisotropy_survives_where_flatness_rounds_to_one():
    A = torch.tensor([1 - 2**-14, 1 + 2**-14]).diag()
    assert spectral_flatness(A) == 1
    assert spectral_anisotropy(A).item() == pytest.approx(2**-29, rel=1e-2)


def test_singular_matrices_have_zero_flatness_and_gradient():
    A = torch.stack([torch.zeros(3, 3), torch.ones(3, 3), torch.eye(3)]).requires_grad_()
    flatness = spectral_flatness(A)
    assert flatness.tolist() == [0, 0, 1]
    assert not torch.autograd.grad(flatness.sum(), A)[0].any()
    assert spectral_flatness(A.to("meta")).shape == (3,)
    with pytest.raises(ValueError, match="indefinite"):
        spectral_flatness(-A)


@pytest.mark.parametrize("values", [[0.1, 1, 3], [1.0, 1, 3], [1.0, 1, 1]])
def test_derivatives_at_ties(values):
    A = torch.tensor(values, dtype=torch.float64).diag().requires_grad_()
    assert gradcheck(spectral_flatness, A)
    assert gradgradcheck(spectral_flatness, A)

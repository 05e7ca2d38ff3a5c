"""Every area follows the one rule for dtypes."""

import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import shortest_path, soft_rank
from newton_losses.linalg import eigh, solve_spd
from newton_losses.nn import CovariancePooling

LARGE = 2**40  # float32 cannot tell this from its neighbours


@pytest.mark.parametrize(
    ("function", "integers"),
    [
        (soft_rank, [LARGE + 1, LARGE]),
        (shortest_path, [[1, LARGE + 1, 1], [LARGE + 2, LARGE, 1], [LARGE + 2, LARGE + 1, 1]]),
        (lambda A: eigh(A).eigenvalues, [[LARGE + 1, LARGE], [LARGE, LARGE + 1]]),
        (lambda A: solve_spd(A, A[0] - A[1]), [[LARGE + 1, LARGE], [LARGE, LARGE + 1]]),
        (CovariancePooling(), [[[LARGE + 1, LARGE - 1]]]),
    ],
    ids=["sorting", "paths", "eigh", "solve", "layers"],
)
def test_integers_compute_in_float64_and_return_the_default_dtype(function, integers):
    x = torch.tensor(integers)
    assert_close(function(x), function(x.double()).float(), rtol=0, atol=0)


@pytest.mark.parametrize("function", [soft_rank, shortest_path, eigh, CovariancePooling()])
@pytest.mark.parametrize("x", [torch.ones(2, 2, 2, dtype=torch.complex64), [[1.0]]])
def test_anything_but_a_real_tensor_is_refused(function, x):
    with pytest.raises(TypeError, match=r"must be a real torch\.Tensor"):
        function(x)

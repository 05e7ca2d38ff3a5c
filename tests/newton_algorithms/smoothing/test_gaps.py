"""The kernel of the gaps against their definition in torch."""

import math

import pytest
import torch
from torch.testing import assert_close

from newton_algorithms.smoothing._gaps import Gaps
from newton_algorithms.smoothing._solving import Solved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("nonnegative", "minimises"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("shape", "dims"), [((1, 5), 1), ((3, 2, 4, 5), 0), ((10, 70, 9, 13), 2)])
def test_the_kernel_equals_the_definition(shape, dims, nonnegative, minimises, maximize, dtype):
    costs, truth = torch.randn(shape[::-1], dtype=dtype), 2 * torch.randn(shape[1:], dtype=dtype)
    costs = costs.permute(*reversed(range(len(shape))))
    solved = Solved(torch.rand(shape, dtype=dtype), dims, nonnegative, minimises)
    # A truth that needs a gradient takes the definition.
    fused, defined = (Gaps(costs, x, solved, dims, maximize) for x in (truth, truth.clone().requires_grad_()))
    assert (fused.is_finite, defined.is_finite) == (True, False)
    assert torch.equal(fused.dense, defined.dense)
    assert_close(fused.sum(), defined.sum())
    assert_close(fused.losses, defined.losses)


@pytest.mark.parametrize("cost", [math.inf, -math.inf, math.nan])
def test_a_cost_that_is_not_finite_takes_the_definition(cost):
    costs, truth = torch.ones(2, 3, 4), torch.zeros(3, 4)
    costs[1, 1, 2] = cost
    gaps = Gaps(costs, truth, Solved(torch.zeros_like(costs), 1, False, False), 1, False)
    assert not gaps.is_finite
    assert gaps.losses.isnan().tolist() == [False, math.isnan(cost), False]

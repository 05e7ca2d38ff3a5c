import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from newton_algorithms import RankingLoss, RobustRankingLoss
from newton_losses import NewtonLoss

pytestmark = [
    pytest.mark.parametrize("method", ["soft_sort", "odd_even"]),
    pytest.mark.usefixtures("backend"),
]


def test_the_value_is_the_formula_and_bounded(method):
    scores, labels = torch.randn(2, 6, 4)
    knee = F.binary_cross_entropy(torch.full((4, 4), 0.25), torch.eye(4)) / 2
    plain = RankingLoss(method, distribution="logistic", reduction="none")(scores, labels)
    assert_close(
        RobustRankingLoss(method, reduction="sum")(scores, labels), (knee * (plain / knee).atan()).sum()
    )
    assert RobustRankingLoss(method)(-1e3 * labels, labels) <= knee * math.pi / 2


def test_derivatives_pass_finite_differences(method):
    scores, labels = torch.randn(2, 2, 4, dtype=torch.float64)
    loss, inputs = RobustRankingLoss(method, temperature=1.0), (scores.requires_grad_(),)
    assert torch.autograd.gradcheck(lambda x: loss(x, labels), inputs)
    assert torch.autograd.gradgradcheck(lambda x: loss(x, labels), inputs)


def test_the_fused_newton_step_equals_autograd_and_ignores_padding(method):
    scores, labels = torch.randn(2, 6, 4, dtype=torch.float64)
    loss = RobustRankingLoss(method, temperature=1.0)
    expected = NewtonLoss(lambda x: loss(x, labels), "hessian", 0.01).target(scores)
    padded = F.pad(scores, (1, 0), value=7.0), F.pad(labels, (1, 0)), F.pad(torch.ones(6, 4).bool(), (1, 0))
    assert_close(NewtonLoss(loss, "hessian", 0.01).target(*padded), F.pad(expected, (1, 0), value=7.0))

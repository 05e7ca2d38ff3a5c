"""Monte Carlo estimates against closed forms. Copies of one problem along the batch multiply the samples."""

import math

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.special import ndtr
from torch.testing import assert_close

from newton_algorithms import FenchelYoungLoss, Graph, imle, shortest_path, smoothed

COPIES = 40_000
Y = torch.tensor([0.3, -0.2, 0.5], dtype=torch.float64)
TRUTH = torch.tensor([1.0, 0, 0], dtype=torch.float64)


def cheapest(costs):
    return costs == costs.amin(-1, keepdim=True)


def assert_estimates(estimate, exact, y, atol):
    def averaged(y):
        return estimate(y.expand(COPIES, -1)).mean()

    for order, derive in enumerate([lambda f, y: f(y), jacobian, hessian]):
        assert_close(derive(averaged, y), derive(exact, y), atol=atol[order], rtol=0)


@pytest.mark.parametrize("reduction", ["baseline", "leave_one_out", "antithetic", "none"])
def test_normal_noise_turns_a_half_space_into_a_probit(reduction):
    normal = torch.tensor([2.0, -1, 2], dtype=torch.float64) / 3
    estimate = smoothed(lambda y: y @ normal > 0, sigma=0.7, samples=5, variance_reduction=reduction)
    assert_estimates(estimate, lambda y: ndtr(y @ normal / 0.7), Y, (0.004, 0.012, 0.025))


@pytest.mark.parametrize("reduction", ["baseline", "antithetic"])
def test_gumbel_noise_turns_argmax_into_softmax(reduction):
    first = smoothed(lambda y: y.argmax(-1) == 0, sigma=0.8, noise="gumbel", variance_reduction=reduction)
    assert_estimates(first, lambda y: (y / 0.8).softmax(0)[0], Y, (0.004, 0.006, 0.015))


@pytest.mark.parametrize("samples", [1, 6])
def test_fenchel_young_with_gumbel_noise_is_cross_entropy(samples):
    loss = FenchelYoungLoss(cheapest, sigma=0.8, samples=samples, noise="gumbel", reduction="none")
    exact = lambda y: -0.8 * (-y / 0.8).log_softmax(0)[0]  # noqa: E731
    assert_estimates(lambda y: loss(y, TRUTH.expand_as(y)), exact, Y, (0.02, 0.01, 0.02))


def test_fenchel_young_with_normal_noise_on_two_roads():
    def exact(costs):  # E max(z₀ − z₁, 0)
        gap = (costs[0] - costs[1]) / math.sqrt(2)
        return math.sqrt(2) * (gap * ndtr(gap) + (-gap * gap / 2).exp() / math.sqrt(2 * math.pi))

    roads = Graph([(0, 1), (0, 1)], 0, 1)
    loss = FenchelYoungLoss(lambda c: shortest_path(c, roads), sigma=1.0, samples=4)
    assert_estimates(lambda c: loss(c, TRUTH[:2].expand_as(c)), exact, Y[:2] + 9, (0.01, 0.006, 0.008))


def test_imle_is_a_difference_of_softmaxes():
    costs, incoming = Y.clone().requires_grad_(), torch.tensor([0.5, 0, -0.2], dtype=torch.float64)
    mean = imle(cheapest, step=2.0, sigma=0.8, samples=3)(costs.expand(COPIES, -1))
    mean.backward(incoming.expand_as(mean))
    assert_close(mean.mean(0), (-Y / 0.8).softmax(0), atol=0.005, rtol=0)
    expected = ((-(Y + 2 * incoming) / 0.8).softmax(0) - (-Y / 0.8).softmax(0)) / 2
    assert_close(costs.grad / COPIES, expected, atol=0.003, rtol=0)


def test_variance_reduction_reduces_variance():
    def spread(reduction):
        y = torch.ones(2000, 3, requires_grad=True)
        smoothed(lambda y: 5 + y.square().sum(-1), sigma=1.0, variance_reduction=reduction)(
            y
        ).sum().backward()
        return y.grad.var(0).sum()

    assert max(map(spread, ["baseline", "leave_one_out", "antithetic"])) < spread("none") / 2


def test_a_tensor_gives_each_entry_its_own_noise():
    sigma = torch.tensor([0.5, 1.0, 1.5], dtype=torch.float64)
    estimate = smoothed(lambda y: y.sum(-1) > 0, sigma=sigma)
    assert_estimates(estimate, lambda y: ndtr(y.sum() / sigma.norm()), Y, (0.004, 0.008, 0.03))


def test_multiplicative_noise_is_log_normal():
    def exact(costs):  # E max(z₀ − z₁, 0), by Margrabe's formula
        spread = 0.5 * math.sqrt(2)
        above = (costs[0] / costs[1]).log() / spread + spread / 2
        return costs[0] * ndtr(above) - costs[1] * ndtr(above - spread)

    costs, options = Y[:2] + 1.5, {"sigma": 0.5, "multiplicative": True}
    loss = FenchelYoungLoss(cheapest, **options)
    assert_estimates(lambda c: loss(c, TRUTH[:2].expand_as(c)), exact, costs, (0.006, 0.005, 0.01))
    estimate = smoothed(lambda z: (z[:, 0] - z[:, 1]).relu(), **options)
    assert_estimates(estimate, exact, costs, (0.006, 0.01, 0.025))

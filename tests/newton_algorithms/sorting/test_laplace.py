"""Sums of Laplace distributions against their dense formulas, and the operators' defaults."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import laplace
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from newton_algorithms import TopKLoss, soft_permutation, soft_quantile, soft_rank, soft_sort, soft_topk

randn = partial(torch.randn, dtype=torch.float64)


class OtherDevice(TorchDispatchMode):
    """Hides the numbers from the kernels."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def eager(function, x):
    return function(x)


def transformed(function, x):
    return torch.func.vjp(function, x)[0]


def on_another_device(function, x):
    with OtherDevice():
        return function(x)


every_route = pytest.mark.parametrize("route", [eager, transformed, on_another_device])


def dense_matrix(u):
    def threshold(rank):
        return brentq(lambda b: laplace.cdf(b - u).sum() - rank, u.min() - 50, u.max() + 50, xtol=1e-14)

    thresholds = np.array([-np.inf, *map(threshold, range(1, len(u))), np.inf])
    return torch.from_numpy(np.diff(laplace.cdf(thresholds[:, None] - u), axis=0))


@pytest.mark.parametrize(("n", "temperature"), [(2, 1.0), (3, 50.0), (9, 0.003), (9, 0.3), (24, 2.0)])
@pytest.mark.parametrize("tied", [False, True])
def test_every_operator_equals_the_dense_formula(n, temperature, tied):
    x, k = randn(n).round() if tied else randn(n), (n + 3) // 4
    u = x.numpy() / temperature
    p, ranks = dense_matrix(u), torch.from_numpy(0.5 + laplace.cdf(u[:, None] - u).sum(1))
    for route in (eager, transformed, on_another_device):
        assert_close(route(partial(soft_permutation, temperature=temperature), x), p)
        assert_close(route(partial(soft_sort, temperature=temperature), x), p @ x)
        assert_close(route(partial(soft_rank, temperature=temperature), x), ranks)
        assert_close(route(partial(soft_topk, k=k, temperature=temperature), x), p[-k:].sum(0))
        loss = partial(TopKLoss(k, temperature=temperature, reduction="none"), labels=torch.arange(n))
        assert_close(route(loss, x.expand(n, n)).neg().exp(), p[-k:].sum(0))


@pytest.mark.parametrize(
    "operator",
    [
        soft_rank,
        soft_sort,
        soft_permutation,
        partial(soft_topk, k=4),
        lambda x, mask: TopKLoss(4, reduction="none")(x, torch.arange(37).expand(5, -1) % 9 == 0, mask),
    ],
)
@pytest.mark.parametrize("spread", [1e-3, 1.0, 300.0])
@pytest.mark.parametrize("kind", ["plain", "tied", "masked", "infinite"])
def test_all_routes_have_the_same_default_value_and_gradient(operator, spread, kind):
    x = (randn(5, 37).mul(3).round() if kind == "tied" else randn(5, 37)) * spread
    if kind == "infinite":
        x[0, 1:8], x[1, 5], x[2, 1:] = -torch.inf, torch.inf, -torch.inf
    mask = torch.rand(5, 37) < torch.tensor([0, 0.1, 0.3, 0.7, 1])[:, None] if kind == "masked" else None
    function, x = partial(operator, mask=mask), x.requires_grad_()
    expected, pull_back = torch.func.vjp(function, x)
    cotangent = torch.randn_like(expected)
    for route in (eager, on_another_device):
        result = route(function, x)
        assert_close(result, expected)
        assert_close(torch.autograd.grad(result, x, cotangent), pull_back(cotangent))


@pytest.mark.parametrize(
    "operator",
    [soft_rank, soft_sort, soft_permutation, partial(soft_topk, k=2), partial(soft_quantile, q=0.3)],
)
def test_default_derivatives_pass_finite_differences(operator):
    x = randn(2, 7, requires_grad=True)
    assert torch.autograd.gradcheck(operator, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(operator, x, fast_mode=True)


@every_route
@pytest.mark.parametrize("n", [2, 3, 5, 17, 100, 1000, 100_000])
def test_default_ranks_keep_the_order_and_sorted_values_stay_near(route, n):
    spreads = torch.tensor([0.05, 1, 10, 100]).repeat(1 + 100 // n)[:, None]
    x = (torch.randn(len(spreads), n) + torch.randn(len(spreads), 1) * 10) * spreads
    values, order = x.sort(stable=True)
    ranks = route(soft_rank, x).gather(1, order)
    rounding = 0.01 if route is transformed and n > 1000 else 1e-4 if route is transformed else 0
    assert (ranks.diff() >= -rounding).all()
    assert (ranks - torch.arange(1, n + 1)).abs().max() < 1.5 + n / 25
    assert ((route(soft_sort, x) - values).abs() < spreads / 4).all()


@pytest.mark.parametrize("spread", [0.05, 1, 30])
def test_default_ranks_of_short_lists_have_a_gradient_at_any_spread(spread):
    x = (torch.randn(200, 5) * spread).requires_grad_()
    gradient = torch.autograd.grad(soft_rank(x), x, torch.randn(200, 5))[0]
    assert (gradient.norm(dim=1) * spread > 1e-3).all()


@every_route
@pytest.mark.parametrize("outliers", [[-500.0], [-1e4] * 9, [-1e9] * 2, [torch.finfo().min] * 9])
def test_outliers_do_not_blur_the_other_items(route, outliers):
    x = torch.tensor([3.0, 1.0, 2.0, *outliers])
    assert_close(route(soft_rank, x)[:3] - len(outliers), x[:3], atol=0.01, rtol=0)
    assert_close(route(soft_sort, x)[-3:], x[:3].sort()[0], atol=0.05, rtol=0)


@every_route
def test_ties_are_alike_and_a_nan_stays_in_its_list(route):
    x = torch.tensor([[7.0] * 4, [1e10, -1e10, 1e10, -1e10], [0, 1, torch.nan, 2]])
    expected = torch.tensor([[2.5] * 4, [3.5, 1.5, 3.5, 1.5], [torch.nan] * 4])
    assert_close(route(soft_rank, x), expected, equal_nan=True)


def test_threads_share_a_batch_with_any_number_of_true_classes():
    x, flags, before = (
        randn(64, 700, requires_grad=True),
        torch.rand(64, 700) < 0.002,
        torch.get_num_threads(),
    )
    try:
        torch.set_num_threads(2)
        found = torch.autograd.grad(TopKLoss(3)(x, flags), x)[0]
    finally:
        torch.set_num_threads(before)
    assert_close(found, torch.func.grad(TopKLoss(3))(x, flags))


def test_naming_a_distribution_still_means_a_network():
    x, classes = randn(3, 6), torch.tensor([0, 1, 2])
    assert_close(soft_rank(x, distribution="cauchy"), soft_rank(x, "odd_even"))
    assert_close(TopKLoss(2, distribution="cauchy")(x, classes), TopKLoss(2, "bitonic")(x, classes))


@every_route
def test_default_projection_sorts_at_any_scale(route):
    for x in (torch.tensor([250.0, 10, 90]), torch.tensor([1e9, torch.finfo().min, 1e-9])):
        assert torch.equal(route(partial(soft_sort, method="projection"), x), x.sort()[0])


@pytest.mark.parametrize("q", [0, 0.37, 1.0, torch.tensor([0.0, 0.5, 0.9]).double()])
@pytest.mark.parametrize(("dim", "keepdim"), [(-1, False), (0, True), (1, False)])
def test_the_hard_limit_of_a_quantile_is_torchs(q, dim, keepdim):
    x, mask = randn(4, 5, 6), torch.rand(4, 5, 6) < 0.6
    found = partial(soft_quantile, x, q, temperature=1e-9, dim=dim, keepdim=keepdim)
    assert_close(found(), x.quantile(q, dim, keepdim))
    assert_close(found(mask=mask), x.masked_fill(~mask, torch.nan).nanquantile(q, dim, keepdim).nan_to_num())


def test_quantiles_of_awkward_input():
    x = torch.tensor([torch.inf, 1.0, 2.0])
    assert soft_quantile(x, torch.tensor([0.5, 0.75, 1])).round().tolist() == [2, torch.inf, torch.inf]
    for q, error in [(50, ValueError), (torch.tensor([0.5, -1]), ValueError), ("median", TypeError)]:
        with pytest.raises(error, match=r"^q"):
            soft_quantile(x, q)
    with pytest.raises(ValueError, match="at least one item"):
        soft_quantile(x[:0], 0.5)

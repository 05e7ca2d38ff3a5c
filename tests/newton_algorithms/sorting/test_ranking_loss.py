import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from newton_algorithms import RankingLoss, soft_permutation
from newton_algorithms.sorting._methods import DISTRIBUTIONS, METHODS

pytestmark = pytest.mark.usefixtures("backend")

OTHERS = [name for name, method in METHODS.items() if method.has_matrix and name != "odd_even"]
every_relaxation = pytest.mark.parametrize(
    ("method", "distribution"),
    [*(("odd_even", tail) for tail in DISTRIBUTIONS), *((m, "logistic") for m in OTHERS)],
)
randn = partial(torch.randn, dtype=torch.float64)


def assert_near(actual, expected, tolerance):
    assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@every_relaxation
@given(labels=st.lists(st.integers(0, 6), min_size=2, max_size=7).filter(lambda x: len(set(x)) > 1))
def test_value_is_the_cross_entropy_of_each_labels_mass(method, distribution, labels):
    labels, options = torch.tensor(labels), {"temperature": 4.0, "distribution": distribution}
    x, members = randn(len(labels)), (labels[:, None] == labels.unique()).double()
    mass = soft_permutation(x, method, **options) @ members
    expected = torch.nn.functional.binary_cross_entropy(mass, members[labels.argsort()], reduction="sum")
    assert_close(RankingLoss(method, **options)(x, labels), expected / len(x) ** 2)


@every_relaxation
@pytest.mark.parametrize("spread", [0.3, 30])
def test_kernels_equal_the_definition(method, distribution, spread):
    loss = RankingLoss(method, distribution=distribution, reduction="none")
    x, labels, weights = (torch.randn(11, 10) * spread).double(), torch.randint(7, (11, 10)), randn(11)
    mask = torch.rand(11, 10) < 0.8
    values, pull_back = torch.func.vjp(lambda x: loss(x, labels, mask), x)
    gradients = pull_back(torch.ones_like(values))[0]
    shifted = torch.func.grad(lambda shift: loss(x + shift, labels, mask) @ weights)
    hessian = torch.func.jacrev(shifted)(torch.zeros_like(x[0]))
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-5)):
        if (fused := loss.derivatives(x.to(dtype), labels, mask)) is None:  # its kernel has no Hessian
            assert method == "laplace"
            leaf = x.to(dtype).detach().requires_grad_()
            assert_near(loss(leaf, labels, mask), values, tolerance)
            assert_near(torch.autograd.grad(loss(leaf, labels, mask).sum(), leaf)[0], gradients, tolerance)
            continue
        assert_near(fused[0], values, tolerance)
        assert_near(fused[1], gradients, tolerance)
        # Far in a thin tail, either Hessian is a small difference of large terms.
        assert_near(fused[2](weights), hessian, 1e-4 if spread > 1 else 10 * tolerance)


@pytest.mark.parametrize("method", ["odd_even", "bitonic"])
def test_weighted_kernels_equal_the_definition(method):
    x, labels, mask = randn(5, 9, requires_grad=True), torch.randint(4, (5, 9)), torch.rand(5, 9) < 0.8
    loss = partial(RankingLoss(method), labels=labels, mask=mask, weights=randn(9).relu())
    assert_close((torch.autograd.grad(loss(x), x)[0], loss(x)), torch.func.grad_and_value(loss)(x))


@every_relaxation
def test_first_and_second_derivatives_include_the_temperature(method, distribution):
    inputs = (randn(2, 4, requires_grad=True), torch.tensor(0.7, dtype=torch.float64, requires_grad=True))
    labels = torch.tensor([[0, 3, 1, 2], [1, 1, 0, 2]])

    def function(x, temperature):
        return RankingLoss(method, temperature=temperature, distribution=distribution)(x, labels)

    assert_close(function(*inputs), function(inputs[0], 0.7))
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@every_relaxation
def test_a_list_reversed_by_a_thousand_temperatures_has_a_useful_gradient(method, distribution):
    loss, labels = RankingLoss(method, distribution=distribution), torch.arange(6)
    x = (torch.tensor([5.0, 4.1, 2.9, 2.2, 1.0, 0.0]) * 100).requires_grad_()
    loss(x, labels).backward()
    assert x.grad[0] > 0 > x.grad[-1]
    assert loss(x - x.grad / x.grad.norm(), labels) < loss(x, labels)
    assert_near(x.grad, torch.func.grad(loss)(x.double(), labels), 1e-5)


@every_relaxation
def test_a_nearly_sorted_list_keeps_its_relative_precision(method, distribution):
    loss, labels = RankingLoss(method, distribution=distribution), torch.tensor([0, 1, 1, 2])
    x = torch.tensor([0.0, 1.0, 1.25, 2.5], requires_grad=True)
    gradient, value = torch.func.grad_and_value(loss)(x.double(), labels)
    if value > 1e-12:  # below that, the reference has no digits left
        assert_near(torch.autograd.grad(loss(x, labels), x)[0], gradient, 2e-3)
    assert_close(loss(x, labels).double(), value, rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize("method", ["odd_even", *OTHERS])
def test_constant_scores_are_pulled_apart(method):
    x = torch.zeros(5, requires_grad=True)
    RankingLoss(method)(x, torch.arange(5)).backward()
    assert x.grad[0] > 0 > x.grad[-1]
    assert_close(x.grad, torch.func.grad(RankingLoss(method))(x, torch.arange(5)))


@pytest.mark.parametrize("method", ["bitonic", "neural_sort"])
def test_infinite_scores_are_left_out_and_nans_stay_out_of_the_hessian(method):
    loss, x, labels = RankingLoss(method), randn(2, 5), randn(2, 5)
    x[0, 0], x[1, 3] = math.inf, math.nan
    losses, gradients, hessian = loss.derivatives(x, labels)
    expected = loss.derivatives(x[0, 1:], labels[0, 1:])
    assert_close((losses[0], gradients[0, 1:]), expected[:2])
    assert gradients[0, 0] == 0
    assert gradients[1].isnan().all()
    assert_close(hessian(torch.ones(2))[1:, 1:], expected[2](torch.ones(1)))


def test_projection_is_refused_with_an_alternative():
    with pytest.raises(ValueError, match="SpearmanLoss"):
        RankingLoss("projection")


def test_threads_share_the_batch_without_changing_the_result():
    x, labels, weights, before = randn(37, 9), randn(37, 9), randn(37), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            losses, gradients, hessian = RankingLoss().derivatives(x, labels)
            results.append((losses, gradients, hessian(weights)))
    finally:
        torch.set_num_threads(before)
    assert_close(*results)


@pytest.mark.parametrize("method", ["odd_even", "bitonic"])
def test_a_score_at_the_end_of_the_range_acts_like_any_distant_one(method):
    loss, labels = RankingLoss(method, temperature=0.01), torch.arange(4)
    lists = [torch.tensor([low, 0.02, 0.0, 0.05]) for low in (torch.finfo().min, -1e9)]
    assert_close(*(loss.derivatives(x, labels)[:2] for x in lists))


@pytest.mark.parametrize("distribution", ["gaussian", "logistic"])
@pytest.mark.parametrize("scale", [1e2, 1e5])
def test_autograd_keeps_float32_gradients_exact_far_from_sorted(distribution, scale):
    scores, labels = torch.randn(2, 20, 6)
    gradient = torch.func.grad(RankingLoss(distribution=distribution))
    found, expected = gradient(scale * scores, labels), gradient((scale * scores).double(), labels)
    assert ((found - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)).all()

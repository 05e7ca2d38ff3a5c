"""The kernels that copy a whole loss, or a part of the arguments' handling, against their definitions."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import (
    AveragePrecisionLoss,
    NDCGLoss,
    RecallLoss,
    ReciprocalRankLoss,
    SpearmanLoss,
    TopKLoss,
    soft_permutation,
    soft_quantile,
    soft_sort,
    soft_topk,
)
from newton_algorithms.sorting._losses._ranking import cross_entropy_definition
from newton_algorithms.sorting._methods import choose_method
from newton_algorithms.sorting._numba import KERNELS
from newton_algorithms.sorting._operation import Operation
from newton_losses import NewtonLoss

LINEAR = [
    partial(NDCGLoss),
    partial(NDCGLoss, k=3, gain="linear"),
    partial(NDCGLoss, gain=lambda grades: (grades - 1).square()),
    partial(SpearmanLoss),
    partial(RecallLoss, 4),
]
FUSED = [
    *LINEAR,
    *(partial(make, method="soft_sort") for make in LINEAR),
    partial(ReciprocalRankLoss),
    partial(ReciprocalRankLoss, k=5),
    partial(AveragePrecisionLoss),
    partial(TopKLoss, 1),
    partial(TopKLoss, 6),
]
randn = partial(torch.randn, dtype=torch.float64)


def refuse(*_):
    raise AssertionError("the definition ran")


def defined(function, x, cotangent=None):
    result, pull_back = torch.func.vjp(function, x)
    cotangent = torch.randn_like(result) if cotangent is None else cotangent
    return result, pull_back(cotangent)[0], cotangent


def assert_equals_definition(function, x, **tolerances):
    expected, gradient, cotangent = defined(function, x)
    result = function(x := x.clone().requires_grad_())
    assert_close((result, torch.autograd.grad(result, x, cotangent)[0]), (expected, gradient), **tolerances)


def hard_lists(n):
    """Smooth, tied, rising and wide scores, with labels from dense to none."""
    x = torch.cat([randn(6, n), (2 * randn(6, n)).round(), randn(6, n).sort()[0], 300 * randn(6, n)])
    density = torch.tensor([2, 0.9, 0.5, 0.1, 1.5 / n, 0]).repeat(4)[:, None]
    return x, torch.randint(1, 4, x.shape) * (torch.rand(x.shape) < density)


@pytest.mark.parametrize("make", FUSED)
@pytest.mark.parametrize(("n", "temperature"), [(2, None), (21, None), (21, 0.3), (150, None)])
@pytest.mark.parametrize("extras", [False, True])
def test_a_fused_loss_equals_its_definition(make, n, temperature, extras, monkeypatch):
    (x, labels), loss = hard_lists(n), make(temperature=temperature, reduction="none")
    mask = torch.rand(x.shape) < 2 * torch.rand(len(x), 1) if extras else None
    weights = torch.randint(4, x.shape) / 2 if extras else None
    function = partial(loss, labels=labels, mask=mask, weights=weights)
    expected, gradient, cotangent = defined(function, x)
    monkeypatch.setattr(Operation, "apply", refuse)
    result = function(x.requires_grad_())
    assert_close((result, torch.autograd.grad(result, x, cotangent)[0]), (expected, gradient))


@pytest.mark.parametrize("n", [7, 8, 9, 63, 64, 65, 1000, 5003])
def test_labels_are_sorted_to_their_last_bit(n):
    steps = torch.stack([torch.randperm(n) for _ in range(3)])
    labels = torch.tensor([[1.0], [-1.0], [0.0]]).double() + steps * np.spacing(1.0)
    x, loss = randn(3, n), SpearmanLoss(reduction="none")
    assert_close(loss(x, labels), loss(x, steps))
    assert_equals_definition(partial(loss, labels=labels), x)


@pytest.mark.parametrize("k", [1, 4, 40, 699])
@pytest.mark.parametrize("temperature", [None, 1e-3, 5.0])
@pytest.mark.parametrize("masked", [False, True])
def test_top_k_selects_the_best_of_any_list(k, temperature, masked):
    x = torch.cat(
        [hard_lists(700)[0][::3], torch.ones(1, 700), randn(1, 700) + 9 * (torch.arange(700) % 16 == 0)]
    )
    mask = torch.rand(x.shape) < torch.logspace(-2.5, 0, len(x))[:, None] if masked else None
    assert_equals_definition(partial(soft_topk, k=k, temperature=temperature, mask=mask), x)
    loss = TopKLoss(k, temperature=temperature, reduction="none")
    assert_equals_definition(partial(loss, labels=torch.rand(x.shape) < 0.02, mask=mask), x)


@pytest.mark.parametrize("make", [partial(TopKLoss, 2), NDCGLoss, AveragePrecisionLoss])
@pytest.mark.parametrize("stray", [math.inf, -math.inf, torch.finfo(torch.float64).min])
@pytest.mark.parametrize("label", [0, 1])
def test_scores_that_are_or_become_infinite(make, stray, label):
    x, labels = randn(3, 6) / 9, torch.eye(3, 6)
    x[0, 4], x[1, 2:], labels[0, 4] = stray, stray, label
    assert_equals_definition(partial(make(reduction="none"), labels=labels), x)


@pytest.mark.parametrize("temperature", [1e-4, 3e-3, 0.1])
def test_a_matrix_of_lists_that_span_many_temperatures(temperature):
    x = hard_lists(90)[0][::6]
    assert_equals_definition(partial(soft_permutation, temperature=temperature), x)


@pytest.mark.parametrize("name", ["odd_even", "bitonic", "neural_sort", "soft_sort", "laplace"])
@pytest.mark.parametrize("weighted", [False, True])
def test_ranking_kernels_with_ties_and_weights(name, weighted):
    (x, labels), method = hard_lists(19), choose_method(name, 0.2, "logistic")
    labels[::6], mask = torch.randperm(19), torch.rand(x.shape) < 0.9
    weights = (torch.randint(4, x.shape).double() / 2,) * weighted
    expected = defined(
        lambda x: cross_entropy_definition(method, (x, labels, mask), *weights), x, 1 + 0 * x[:, 0]
    )
    kernel = KERNELS[type(method), "weighted_ranking_loss" if weighted else "ranking_loss"]
    assert_close(kernel(method, (x, labels, mask), True, 1.0, *weights)[:2], expected[:2])


@pytest.mark.parametrize("make", [NDCGLoss, SpearmanLoss])
def test_only_short_laplace_lists_have_a_closed_form(make):
    assert make().derivatives(randn(2, 64), torch.randint(3, (2, 64))) is not None
    assert make().derivatives(randn(2, 65), torch.randint(3, (2, 65))) is None
    x, labels = randn(30, 9), torch.randint(3, (30, 9))
    by_autograd = NewtonLoss(lambda x, labels: make()(x, labels), "hessian")
    assert_close(NewtonLoss(make(), "hessian").target(x, labels), by_autograd.target(x, labels))


@pytest.mark.parametrize("ignore_index", [-100, 2])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_class_indices_become_the_same_flags(ignore_index, dtype):
    loss, classes = TopKLoss(2, ignore_index=ignore_index, reduction="none"), torch.arange(6).view(2, 3)
    x = randn(2, 3, 7)
    assert_close(loss(x, classes.to(dtype)), torch.vmap(loss)(x, classes))


def test_a_retained_graph_gives_the_same_gradient_twice():
    x = randn(3, 5, requires_grad=True)
    loss = NDCGLoss()(x, torch.arange(3))
    first = torch.autograd.grad(loss, x, retain_graph=True)[0]
    expected = 3 * first
    first.zero_()
    assert_close(torch.autograd.grad(3 * loss, x)[0], expected)


@pytest.mark.parametrize("dim", [0, 1, -2, -1])
@pytest.mark.parametrize("q", [0.0, 0.25, 0.3, 1.0])
def test_a_quantile_by_a_number_equals_that_by_a_tensor(dim, q):
    x = randn(5, 4, 9)
    assert_close(soft_quantile(x, q, dim=dim), soft_quantile(x, torch.tensor(q, dtype=x.dtype), dim=dim))


def test_a_quantile_on_an_item_ignores_its_infinite_neighbour():
    x = torch.arange(101.0).masked_fill(torch.arange(101) > 55, math.inf)
    assert soft_quantile(x, 0.55) == soft_sort(x)[55]


def test_a_threshold_in_a_huge_gap_still_moves_its_neighbours():
    high = 10 ** (15 + 3 * torch.rand(4000, 1, dtype=torch.float64))
    x = torch.cat([high, torch.zeros(4000, 5)], 1).requires_grad_()
    loss = TopKLoss(1, temperature=0.3, reduction="sum")(x, torch.ones(4000, dtype=torch.long))
    assert_close(torch.autograd.grad(loss, x)[0].sum(1), torch.zeros(4000, dtype=torch.float64))

"""The losses under their default settings, far from short lists of unit scores."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch.testing import assert_close

from newton_algorithms import (
    AveragePrecisionLoss,
    NDCGLoss,
    RankingLoss,
    RecallLoss,
    ReciprocalRankLoss,
    RobustRankingLoss,
    SpearmanLoss,
    TopKLoss,
)
from newton_losses import NewtonLoss

SCALE_FREE = [
    partial(TopKLoss, 1),
    partial(TopKLoss, 5),
    partial(NDCGLoss),
    partial(NDCGLoss, k=2),
    partial(NDCGLoss, gain="linear"),
    partial(SpearmanLoss),
    partial(RecallLoss, 2),
    partial(ReciprocalRankLoss),
    partial(ReciprocalRankLoss, k=2),
    partial(AveragePrecisionLoss),
]
EVERY = [*SCALE_FREE, partial(NDCGLoss, "neural_sort"), partial(RankingLoss), partial(RobustRankingLoss)]
randn = partial(torch.randn, dtype=torch.float64)


def over(losses):
    return pytest.mark.parametrize(
        "make", losses, ids=lambda make: f"{make.func.__name__}{make.args}{make.keywords}"
    )


def value_and_gradient(loss, x, *args, **kwargs):
    x = x.detach().requires_grad_()
    value = loss(x, *args, **kwargs)
    return value, torch.autograd.grad(value.sum(), x)[0]


@over(SCALE_FREE)
@given(
    n=st.sampled_from([2, 3, 4, 5, 10, 100, 1000, 30_000]),
    spread=st.sampled_from([0.05, 0.3, 1, 10, 30]),
    depth=st.sampled_from([0.1, 3, 100]),
    others=st.integers(0, 3),
)
def test_a_relevant_item_in_last_place_gets_a_useful_push(make, n, spread, depth, others):
    loss, x, labels = make(reduction="sum"), torch.randn(4, n), torch.zeros(4, n, dtype=torch.long)
    if isinstance(loss, TopKLoss) and n <= loss.k + others:
        loss.k, others = 1, 0
    labels[:, : 1 + min(others, n - 2)] = 1
    x[:, 0] = x[:, 1:].amin(1) - depth
    x = x / x.std(1, keepdim=True) * spread
    push = -value_and_gradient(loss, x, labels)[1][:, 0]
    assert (push * spread > 1e-3 / labels.sum(1)).all()  # what a rise of one spread takes off the loss


@pytest.mark.parametrize("spread", [0.05, 1, 30])
@pytest.mark.parametrize("n", [2, 5, 20])
def test_the_papers_default_pushes_a_relevant_item_in_last_place_up(spread, n):
    x = torch.randn(50, n) * spread
    gradient = value_and_gradient(RankingLoss(reduction="sum"), x, x.argmin(1))[1]
    assert (gradient.gather(1, x.argmin(1, True)) < 0).all()


@pytest.mark.parametrize("spread", [0.05, 1, 30])
def test_top_k_never_pushes_the_true_class_down(spread):
    x, classes = torch.randn(100, 1000) * spread, torch.randint(1000, (100,))
    assert (value_and_gradient(TopKLoss(5), x, classes)[1].gather(1, classes[:, None]) < 0).all()


@pytest.mark.parametrize("method", [None, "neural_sort", "projection"])
def test_wide_gaps_leave_every_wrong_list_a_gradient(method):
    for loss in (NDCGLoss(method), NDCGLoss(method, k=2)):
        assert value_and_gradient(loss, torch.tensor([8.0, 5, 2, -3]), torch.tensor(3))[1][3] < -1e-3
    x, labels = torch.randn(200, 5) * 10, torch.rand(200, 5)
    gradient = value_and_gradient(SpearmanLoss(method, reduction="sum"), x, labels)[1]
    assert (gradient.norm(dim=1) > 1e-4)[(x.argsort() != labels.argsort()).any(1)].all()


@over(SCALE_FREE)
def test_constant_scores_have_a_finite_push(make):
    gradient = value_and_gradient(make(), torch.zeros(8), torch.tensor(2))[1]
    assert -100 < gradient[2] < -0.01


@over(SCALE_FREE)
@pytest.mark.parametrize("sentinel", [-1e4, -1e9, torch.finfo().min])
def test_a_sentinel_score_does_not_blur_the_others(make, sentinel):
    x, labels = torch.randn(3, 9), torch.tensor([0, 1, 2])
    near, far = (
        value_and_gradient(make(), x.index_fill(1, torch.tensor([7, 8]), low), labels)
        for low in (-torch.inf, sentinel)
    )
    assert_close(near[1][:, :7], far[1][:, :7], atol=1e-4, rtol=1e-3)
    assert_close(near[0], far[0], atol=1e-4, rtol=1e-3)


@over(EVERY)
@pytest.mark.parametrize("weighted", [False, True])
def test_derivatives_pass_finite_differences(make, weighted):
    x, labels, mask = randn(2, 7, requires_grad=True), torch.randint(3, (2, 7)), torch.rand(2, 7) < 0.9
    inputs = (x, randn(2, 7).exp().requires_grad_()) if weighted else (x,)

    def function(x, weights=None):
        return make()(x, labels, mask, weights=weights)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("method", [None, "projection"])
@given(labels=st.lists(st.integers(0, 3), min_size=2, max_size=30).filter(lambda x: len(set(x)) > 1))
def test_spearman_is_one_less_rho_and_a_better_order_never_costs_more(method, labels):
    labels = torch.tensor(labels)
    x, loss = randn(len(labels)), SpearmanLoss(method, reduction="none")
    assert SpearmanLoss(method, temperature=1e-9)(x, labels).item() == pytest.approx(
        1 - spearmanr(x, labels).statistic
    )
    for i, j in ((x[:, None] < x) & (labels[:, None] > labels)).nonzero()[:10].tolist():
        better = x.clone()
        better[[i, j]] = x[[j, i]]
        assert loss(better, labels) <= loss(x, labels) + 1e-12


def test_spearman_prefers_the_perfect_order_of_two_relevant_items_to_constant_scores():
    x, labels, loss = torch.linspace(-2, 2, 100), torch.arange(100) >= 98, SpearmanLoss()
    assert loss(x, labels) < loss(0 * x, labels) == pytest.approx(1)


@over(EVERY)
@pytest.mark.parametrize(
    ("shape", "labels", "mask"),
    [((4, 5, 1), (4, 5, 1), None), ((4, 5, 1), (4, 5), (4, 5)), ((6, 1), (6, 1), None), ((6, 1), (6,), None)],
)
def test_a_trailing_axis_of_one_is_an_error_that_names_the_shape(make, shape, labels, mask):
    arguments = torch.zeros(labels, dtype=torch.long), mask and torch.ones(mask, dtype=torch.bool)
    for loss in (make(), NewtonLoss(make())):
        with pytest.raises(ValueError, match=rf"shape \({str(shape)[1:-1]}\).*squeeze"):
            loss(torch.randn(shape, requires_grad=True), *arguments)


@over(EVERY)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_masked_and_ignored_lists_change_nothing_wrapped_or_not(make, weighted, reduction):
    x, classes, kept = randn(6, 7), torch.randint(7, (6,)), torch.tensor([1, 0, 1, 1, 0, 1]).bool()
    weights, flags = {"weights": randn(7).exp()} if weighted else {}, torch.nn.functional.one_hot(classes, 7)
    loss = make(reduction=reduction, ignore_index=-1)
    value, gradient = value_and_gradient(loss, x[kept], flags[kept], **weights)
    expected = value, torch.zeros_like(x).index_put([kept], gradient)
    x[1] = torch.nan
    for arguments in [(flags, kept[:, None]), (classes.masked_fill(~kept, -1),)]:
        assert_close(value_and_gradient(loss, x, *arguments, **weights), expected)
        assert_close(torch.func.grad_and_value(loss)(x, *arguments, **weights)[::-1], expected)
        for curvature in (
            "fisher",
            "hessian",
        ):  # under this much damping, the direction is the gradient over λ
            found = value_and_gradient(NewtonLoss(loss, curvature, 1e12), x, *arguments, **weights)
            assert_close((found[0], found[1] * 1e12), expected)
    assert loss(x, torch.full((6,), -1)) == 0


@over(EVERY)
def test_weights_of_one_change_nothing_and_scale_the_loss(make):
    x, labels, mask = randn(5, 8), torch.randint(3, (5, 8)), torch.rand(5, 8) < 0.8
    ones, plain = torch.ones(5, 8).masked_fill(~mask, torch.nan), value_and_gradient(make(), x, labels, mask)
    assert_close(value_and_gradient(make(), x, labels, mask, weights=ones), plain)
    if make.func is not RobustRankingLoss:
        assert_close(
            value_and_gradient(make(), x, labels, mask, weights=3 * ones), [3 * part for part in plain]
        )


@over([make for make in SCALE_FREE if make.func is not SpearmanLoss])
def test_the_weight_of_a_lone_click_multiplies_its_lists_loss(make):
    x, clicks, weights, loss = randn(5, 8), torch.randint(8, (5,)), randn(8).exp(), make(reduction="none")
    assert_close(loss(x, clicks, weights=weights), weights[clicks] * loss(x, clicks))


def test_negative_flags_are_not_true_classes():
    x, flags = randn(3, 6), torch.eye(3, 6)
    for loss in (TopKLoss(2), TopKLoss(2, "bitonic"), RecallLoss(2)):
        assert_close(loss(x, 2 * flags - 1), loss(x, flags))
        assert_close(torch.vmap(loss)(x, 2 * flags - 1).mean(), loss(x, flags))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: TopKLoss(1)(x, torch.tensor([0, -1])), ValueError, "got -1.*ignore_index"),
        (lambda x: NDCGLoss()(x, torch.zeros(2)), TypeError, "class indices"),
        (lambda x: NDCGLoss()(x, x, weights=-torch.ones(3)), ValueError, "weights must be at least 0"),
        (lambda x: NDCGLoss()(x, x, weights=torch.ones(2)), ValueError, "do not broadcast"),
        (lambda x: NDCGLoss(gain="square"), ValueError, "gain"),
        (lambda x: NDCGLoss(gain=torch.neg)(x, x), ValueError, "gains of at least 0"),
        (lambda x: NDCGLoss(gain=torch.sum)(x, x), ValueError, "result of gain"),
        (lambda x: RecallLoss(0), ValueError, "k must be"),
        (lambda x: SpearmanLoss(ignore_index=None), TypeError, "ignore_index"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))

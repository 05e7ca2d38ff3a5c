"""What every loss on lists must do, and the values of those that relax a metric."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, ndcg_score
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
    soft_permutation,
)
from newton_algorithms.sorting._methods import METHODS, Softmax
from newton_losses import NewtonLoss

pytestmark = pytest.mark.usefixtures("backend")

MATRIX_METHODS = [name for name, method in METHODS.items() if method.has_matrix]
GRADED = [partial(RankingLoss, m) for m in MATRIX_METHODS]
GRADED += [partial(loss, m) for loss in (NDCGLoss, SpearmanLoss) for m in METHODS]
GRADED += [partial(RobustRankingLoss, "soft_sort")]
LOSSES = GRADED + [partial(TopKLoss, 2, m) for m in MATRIX_METHODS]
LOSSES += [
    partial(RecallLoss, 2, "laplace"),
    *(partial(loss, "laplace") for loss in (ReciprocalRankLoss, AveragePrecisionLoss)),
]
randn = partial(torch.randn, dtype=torch.float64)


def over(losses):
    return pytest.mark.parametrize("make", losses, ids=lambda make: f"{make.func.__name__}-{make.args[-1]}")


def value_and_gradient(loss, x, *args):
    x = x.detach().requires_grad_()
    value = loss(x, *args)
    return value, torch.autograd.grad(value.sum(), x)[0]


@over(LOSSES)
@settings(max_examples=12)
@given(
    flags=st.lists(st.booleans(), min_size=1, max_size=11),
    filler=st.sampled_from([0.0, -1e30, math.inf, math.nan]),
)
def test_padding_changes_nothing(make, flags, filler):
    mask = torch.tensor(flags)
    x, labels = (
        v.masked_fill(~mask, filler) for v in (randn(len(mask)), torch.randint(3, mask.shape).double())
    )
    value, gradient = value_and_gradient(make(), x, labels, mask)
    assert_close((value, gradient[mask]), value_and_gradient(make(), x[mask], labels[mask]))
    assert not gradient[~mask].any()
    assert_close((gradient, value), torch.func.grad_and_value(make())(x, labels, mask))


@over(LOSSES)
@pytest.mark.parametrize("curvature", ["fisher", "hessian"])
def test_newton_directions_are_the_dense_ones_and_ignore_padding(make, curvature):
    loss, x, labels = make(temperature=1.0, reduction="sum"), randn(6, 4), torch.randint(3, (6, 4))
    gradient = value_and_gradient(loss, x, labels)[1]
    matrix = gradient.T @ gradient
    if curvature == "hessian":
        matrix = torch.autograd.functional.hessian(lambda shift: loss(x + shift, labels), 0 * x[0])
    expected = torch.linalg.solve(matrix / 6 + 3 * torch.eye(4), gradient.T).T
    pad = partial(torch.nn.functional.pad, pad=(1, 0))
    criterion = NewtonLoss(loss, curvature, 3.0, indefinite="keep")
    arguments = pad(x, value=math.nan), pad(labels), pad(torch.ones(6, 4, dtype=torch.bool))
    assert_close(value_and_gradient(criterion, *arguments)[1], pad(expected))


@over(GRADED)
@pytest.mark.parametrize("label", [0, 2])
def test_equal_labels_give_zero_loss_and_gradient(make, label):
    value, gradient = value_and_gradient(make(), randn(3), torch.full((3,), label))
    assert value == 0
    assert not gradient.any()


@over(LOSSES)
def test_a_nan_stays_in_its_list(make):
    loss, x, labels = make(reduction="none"), randn(4, 5), torch.tensor([0.0, 2, 0, 1, 1]).repeat(4, 1)
    x[1, 2] = labels[3, 0] = math.nan
    values, gradients = value_and_gradient(loss, x, labels)
    assert values[1::2].isnan().all()
    assert_close((values[::2], gradients[::2]), value_and_gradient(loss, x[::2], labels[::2]))


@over(LOSSES)
def test_shapes_reductions_and_half_precision(make):
    x, labels = torch.randn(2, 3, 4), torch.randint(3, (2, 3, 4))
    each = make(reduction="none")(x, labels)
    assert_close(each[1, 2], make()(x[1, 2], labels[1, 2]))
    assert_close((make()(x, labels), make(reduction="sum")(x, labels)), (each.mean(), each.sum()))
    assert_close(make()(x.bfloat16(), labels.bfloat16()), make()(x.bfloat16().float(), labels).bfloat16())
    for n in (0, 1):
        assert make()(x[..., :n], labels[..., :n], torch.ones(2, 3, n, dtype=torch.bool)) == 0
    with pytest.raises(ValueError, match="labels must have shape"):
        make()(x, labels[..., :3])


@over(LOSSES)
def test_a_temperature_parameter_is_learned_inside_the_wrapper(make):
    loss = make(temperature=torch.nn.Parameter(torch.tensor(0.8, dtype=torch.float64)))
    x, labels, mask = randn(8, 5), torch.randint(3, (8, 5)), torch.rand(8, 5) < 0.8
    x = x.masked_fill(~mask, math.nan).requires_grad_()
    criterion = NewtonLoss(loss)
    criterion(x, labels, mask).backward()
    above, below = (make(temperature=0.8 + step)(x, labels, mask) for step in (1e-6, -1e-6))
    assert_close(next(criterion.parameters()).grad, (above - below) / 2e-6)


@pytest.mark.parametrize("method", METHODS)
def test_hard_limits_are_the_metrics(method):
    x, grades, truth = randn(9), torch.randint(4, (9,)), randn(9)
    for k in (None, 3):
        expected = 1 - ndcg_score(2.0 ** grades[None] - 1, x[None], k=k)
        assert NDCGLoss(method, k=k, temperature=1e-10)(x, grades).item() == pytest.approx(expected, abs=1e-6)
        for gain in ("linear", torch.sqrt):
            expected = 1 - ndcg_score((grades if gain == "linear" else grades.sqrt())[None], x[None], k=k)
            found = NDCGLoss(method, k=k, gain=gain, temperature=1e-10)(x, grades)
            assert found.item() == pytest.approx(expected, abs=1e-6)
    relevant = x < x.quantile(0.8)
    relevant[x.argsort()[[1, 4]]] = False  # the places of the others are 3, 4, 6, 7 and 9
    for make, expected in [
        (AveragePrecisionLoss, average_precision_score(relevant, x)),
        (partial(RecallLoss, 4), 2 / 5),
        (ReciprocalRankLoss, 1 / 3),
        (partial(ReciprocalRankLoss, k=2), 0),
    ]:
        assert 1 - make(method, temperature=1e-10)(x, relevant).item() == pytest.approx(expected, abs=1e-6)
    expected = 1 - spearmanr(x, truth).statistic
    assert SpearmanLoss(method, temperature=1e-10)(x, truth).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_constant_scores_have_a_spearman_loss_that_leads_away(method):
    value, gradient = value_and_gradient(SpearmanLoss(method), torch.zeros(4), torch.arange(4))
    assert 0 < value < 1.001  # a network leaves tied scores partly in their places
    assert gradient[0] > 0 > gradient[-1] > -math.inf


@pytest.mark.parametrize("method", MATRIX_METHODS)
def test_top_k_loss_is_the_log_membership_however_small(method):
    loss, x = TopKLoss(2, method, temperature=0.1, distribution="logistic"), randn(3, 6) / 5
    logs = (
        soft_permutation(x, method, temperature=0.1, distribution="logistic")[:, -2:]
        .sum(1)
        .log()
        .clamp(max=0)
    )
    assert_close(loss(x, torch.tensor([4, 4, 4])), -logs[:, 4].mean())
    assert_close(loss(x, (torch.arange(6) < 2).expand(3, 6)), -logs[:, :2].mean())
    value, gradient = value_and_gradient(loss, torch.tensor([-1000.0, 0, 1, 2]), torch.tensor(0))
    assert 9000 < value < math.inf
    assert gradient[0] < -1


@pytest.mark.parametrize("loss", [NDCGLoss(), NDCGLoss("projection", k=3), SpearmanLoss()])
@pytest.mark.parametrize("scale", [1e-12, 0.3, 2000.0])
def test_metric_kernels_equal_the_definition_for_grades_of_any_size(loss, scale):
    x, labels, mask = randn(30, 9), torch.randint(5, (30, 9)).double() * scale, torch.rand(30, 9) < 0.6
    gradient, value = torch.func.grad_and_value(loss)(x, labels, mask)
    assert_close(value_and_gradient(loss, x, labels, mask), (value, gradient))


@pytest.mark.parametrize("make", [partial(NDCGLoss, k=4), SpearmanLoss])
@pytest.mark.parametrize("method", ["neural_sort", "soft_sort", "projection", "laplace"])
@pytest.mark.parametrize(
    ("batch", "n", "temperature"), [(9, 1, 1.0), (9, 6, None), (45, 40, 0.3), (3, 9, 1e-4)]
)
def test_metric_hessians_equal_autograd(make, method, batch, n, temperature):
    loss, weights = make(method, temperature=temperature, reduction="none"), randn(batch).abs()
    x, labels, mask = randn(batch, n), torch.randint(4, (batch, n)), torch.rand(batch, n) < 0.8
    mask[0], x[1] = False, x[1].round()
    expected = torch.autograd.functional.hessian(
        lambda shift: weights @ loss(x + shift, labels, mask), 0 * x[0], vectorize=True
    )
    assert_close(loss.derivatives(x, labels, mask)[2](weights), expected, rtol=1e-7, atol=1e-5)


def test_weights_multiply_each_items_term():
    x, labels, weights = (
        torch.tensor([4.0, 3, 2, 1]),
        torch.tensor([0, 1, 1, 0]),
        torch.tensor([9.0, 1, 6, 9]),
    )
    second, logs = 1 / math.log2(3), soft_permutation(x, temperature=1.0)[-1].log()
    for loss, expected in [
        (RecallLoss(2, temperature=1e-3), 6 / 2),
        (ReciprocalRankLoss(temperature=1e-3), (1 + 6) / 2 * (1 - 1 / 2)),
        (AveragePrecisionLoss(temperature=1e-3), (1 / 2 + 6 / 3) / 2),
        (NDCGLoss(temperature=1e-3), (6 + second - (second + 6 / 2)) / (1 + second)),
        (TopKLoss(1, temperature=1.0), -(logs[1] + 6 * logs[2]).item() / 2),
    ]:
        assert loss(x, labels, weights=weights).item() == pytest.approx(expected, rel=1e-5)
    p, truth = soft_permutation(x, "odd_even"), torch.eye(4)
    expected = torch.nn.functional.binary_cross_entropy(p, truth, weights)
    assert_close(RankingLoss()(x, torch.arange(4), weights=weights), expected)


def test_bad_labels():
    with pytest.raises(ValueError, match="from 0 to 2; got 3"):
        TopKLoss(1)(torch.zeros(2, 3), torch.tensor([0, 3]))
    with pytest.raises(ValueError, match="at least 0"):
        NDCGLoss()(torch.zeros(2), torch.tensor([-1, 1]))


FUSED = [
    partial(RankingLoss, "bitonic"),
    partial(RankingLoss, "neural_sort"),
    partial(RobustRankingLoss, "soft_sort"),
    partial(NDCGLoss, "neural_sort"),
    partial(SpearmanLoss, "projection"),
    partial(NDCGLoss, "laplace"),
    partial(SpearmanLoss, "laplace"),
]


@over(FUSED)
def test_a_later_hessian_sees_the_same_numbers_and_only_lists_with_a_weight(make):
    x, labels, weights = randn(20, 6), torch.randint(3, (20, 6)).double(), torch.zeros(20).double()
    loss, hessian = make(temperature=1.0), make(temperature=torch.tensor(1.0)).derivatives(x, labels)[2]
    assert not hessian(weights).any()
    weights[[3, 17]] = 2
    expected = loss.derivatives(x[[3, 17]], labels[[3, 17]])[2](weights[[3, 17]])
    x.zero_()
    labels.zero_()
    assert_close(hessian(weights), expected)


def test_long_lists_take_turns_in_a_sum_of_hessians(monkeypatch):
    batches, hessian_of = [], Softmax.expectation_hessian
    monkeypatch.setattr(
        Softmax,
        "expectation_hessian",
        lambda self, x, *rest: batches.append(len(x)) or hessian_of(self, x, *rest),
    )
    hessian = NDCGLoss("neural_sort").derivatives(torch.randn(32, 300), torch.randint(4, (32, 300)))[2]
    assert batches == []
    assert hessian((torch.arange(32) < 3).float()).shape == (300, 300)
    assert batches == [1, 1, 1]


@over(LOSSES)
def test_a_call_in_inference_mode_does_not_spoil_a_later_one(make):
    x, labels = randn(13, 17), torch.randint(3, (13, 17))
    with torch.inference_mode():
        expected = make()(x, labels)
    value = make()(x.requires_grad_(), labels)
    assert_close(value, expected)
    assert torch.autograd.grad(value, x, create_graph=True)[0].isfinite().all()

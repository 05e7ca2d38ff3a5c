"""What the seams promise to whoever adds a method, a loss or a back end."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import NDCGLoss, RankingLoss, RobustRankingLoss, SpearmanLoss, TopKLoss, soft_rank
from newton_algorithms.sorting._losses._list_loss import ListLoss
from newton_algorithms.sorting._methods import METHODS, Method, Network, Softmax
from newton_algorithms.sorting._numba import KERNELS
from newton_algorithms.sorting._rank_weights import AmongTop
from newton_losses import NewtonLoss

FUSED = [RankingLoss, RobustRankingLoss, NDCGLoss, SpearmanLoss]


def arguments():
    x = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    return x, torch.randint(3, (6, 5)), torch.rand(6, 5) < 0.8


def value_and_gradient(loss, x, *args):
    value = loss(x, *args)
    return value, torch.autograd.grad(value, x)[0]


def refuse(*_):
    raise AssertionError("the definition ran")


@pytest.mark.parametrize("base", FUSED)
@pytest.mark.parametrize("curvature", [None, "fisher", "hessian"])
def test_a_subclass_that_changes_the_formula_is_obeyed(base, curvature):
    class Squared:
        def _losses(self, scores, labels, mask):
            return super()._losses(scores, labels, mask).square()

    class Changed(Squared, base):
        pass

    def by_hand(scores, labels, mask):
        return base(temperature=1.0, reduction="none")(scores, labels, mask).square().mean()

    wrap = (lambda loss: loss) if curvature is None else partial(NewtonLoss, curvature=curvature, damping=0.5)
    inputs = arguments()
    assert Changed().derivatives(*inputs) is None
    assert_close(
        value_and_gradient(wrap(Changed(temperature=1.0)), *inputs),
        value_and_gradient(wrap(by_hand), *inputs),
    )


@pytest.mark.parametrize("base", FUSED)
def test_a_subclass_that_keeps_the_formula_keeps_its_kernel(base):
    inputs = arguments()
    assert_close(
        type("Renamed", (base,), {})("soft_sort").derivatives(*inputs)[:2],
        base("soft_sort").derivatives(*inputs)[:2],
    )


def test_new_losses_run_on_the_methods_kernels(monkeypatch):
    class Hits(ListLoss):
        def _losses(self, scores, labels, mask):
            return -(self._operation("expectation", AmongTop(2)).apply(scores, mask) * labels).sum(1)

    class Doubled(RankingLoss):
        def _losses(self, scores, labels, mask):
            return 2 * super()._losses(scores, labels, mask)

    inputs, losses = arguments(), [Hits("bitonic"), Doubled()]
    expected = [torch.func.grad_and_value(loss)(*inputs)[::-1] for loss in losses]
    monkeypatch.setattr(Network, "_sweep", refuse)
    assert_close([value_and_gradient(loss, *inputs) for loss in losses], expected)


class PublishedNeuralSort(Method):
    def logits(self, x, count, ranks):
        real = torch.arange(x.shape[1]) < count
        distances = ((x.unsqueeze(2) - x.unsqueeze(1)).abs() * real.unsqueeze(1)).sum(2)
        return (
            (2 * ranks + 1 - count).unsqueeze(2) * x.unsqueeze(1) - distances.unsqueeze(1)
        ) / self.temperature


@pytest.mark.parametrize("make", [*FUSED, partial(TopKLoss, 2)])
@pytest.mark.parametrize("temperature", [0.7, torch.tensor(0.7, dtype=torch.float64)])
@pytest.mark.parametrize("padded", [False, True])
def test_a_method_that_gives_only_logits_serves_every_loss(make, temperature, padded, monkeypatch):
    monkeypatch.setitem(METHODS, "published", PublishedNeuralSort)
    inputs = arguments()[: 2 + padded]
    new, known = (make(name, temperature=temperature) for name in ("published", "neural_sort"))
    assert_close(value_and_gradient(new, *inputs), value_and_gradient(known, *inputs))


def test_a_new_method_gets_a_kernel_and_the_fused_metrics_from_one_entry(monkeypatch):
    class Renamed(Softmax):
        logits = refuse

    monkeypatch.setitem(METHODS, "renamed", Renamed)
    x, labels, mask = arguments()
    with pytest.raises(AssertionError, match="definition ran"):
        soft_rank(x, "renamed")
    monkeypatch.setitem(KERNELS, (Renamed, "expectation"), KERNELS[Softmax, "expectation"])
    assert_close(soft_rank(x, "renamed", mask=mask), soft_rank(x, "soft_sort", mask=mask))
    assert_close(*(NDCGLoss(name).derivatives(x, labels, mask)[:2] for name in ("renamed", "soft_sort")))

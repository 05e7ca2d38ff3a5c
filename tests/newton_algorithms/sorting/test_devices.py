"""The definitions in torch, which every other device and every transform runs."""

from functools import partial

import pytest
import torch
from diffsort import DiffSortNet
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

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
    soft_rank,
    soft_sort,
)
from newton_algorithms.sorting._methods import DISTRIBUTIONS, METHODS

LOSSES = [
    *map(RankingLoss, (name for name, method in METHODS.items() if method.has_matrix)),
    RankingLoss(distribution="gaussian"),
    RankingLoss(distribution="logistic_phi"),
    RecallLoss(2),
    ReciprocalRankLoss(),
    AveragePrecisionLoss(),
    SpearmanLoss("projection"),
    TopKLoss(2, "bitonic"),
    TopKLoss(2),
    TopKLoss(2, "soft_sort"),
    NDCGLoss(k=2),
    NDCGLoss("odd_even"),
    SpearmanLoss(),
    RobustRankingLoss(),
]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: f"{type(loss).__name__}-{loss.method}")


class Counter(TorchDispatchMode):
    """Also hides the numbers from the kernels, as another device does."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        return function(*args, **(kwargs or {}))


def arguments(n=4, device="cpu"):
    x = torch.randn(3, n, dtype=torch.float64, device=device, requires_grad=True)
    return x, torch.randint(3, (3, n), device=device), torch.rand(3, n, device=device) < 0.9


def value_and_gradient(function, x, *args):
    value = function(x, *args)
    return value, torch.autograd.grad(value.square().sum(), x)[0]


@every_loss
def test_the_path_of_other_devices_equals_the_kernels(loss):
    inputs = arguments(7)
    with Counter():
        defined = value_and_gradient(loss, *inputs)
    assert_close(defined, value_and_gradient(loss, *inputs))


@pytest.mark.parametrize("operator", [soft_sort, soft_rank, soft_permutation])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("n", [1, 2, 7])
def test_the_path_of_other_devices_equals_the_kernels_for_operators(operator, distribution, n):
    function, x = partial(operator, method="bitonic", distribution=distribution), arguments(n)[0]
    with Counter():
        defined = value_and_gradient(function, x)
    assert_close(defined, value_and_gradient(function, x))


@pytest.mark.parametrize("distribution", ["logistic", "gaussian"])
def test_the_path_of_other_devices_keeps_the_gradient_of_huge_mistakes(distribution):
    (x, labels, _), loss = arguments(7), RankingLoss(distribution=distribution)
    x = (1000 * x).float()
    with Counter():
        defined = value_and_gradient(loss, x, labels)
    expected = value_and_gradient(loss, x, labels)
    assert_close(defined, expected, rtol=1e-4, atol=1e-4 * expected[1].abs().max().item())


@every_loss
def test_losses_stay_on_the_device(loss):
    assert all(result.is_meta for result in value_and_gradient(loss, *arguments(device="meta")))
    with FakeTensorMode():
        assert value_and_gradient(loss, *arguments())[1].shape == (3, 4)


@pytest.mark.parametrize("method", METHODS)
def test_operators_stay_on_the_device_and_map(method):
    for operator in (soft_sort, soft_rank, soft_permutation)[: 3 if METHODS[method].has_matrix else 2]:
        function, x = partial(operator, method=method), arguments()[0]
        assert value_and_gradient(function, arguments(device="meta")[0])[1].is_meta
        assert_close(torch.vmap(function)(x), function(x))


@every_loss
def test_per_list_gradients_by_vmap(loss):
    inputs = arguments()
    assert_close(
        torch.vmap(torch.func.grad(loss))(*inputs), 3 * torch.autograd.grad(loss(*inputs), inputs[0])[0]
    )


@pytest.mark.parametrize("index", [1, 2, 3, -8, -7, -6, -4, -2, -1])
def test_losses_compile_without_a_graph_break(index):
    torch.compiler.reset()
    loss, inputs = LOSSES[index], arguments(3)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(value_and_gradient(compiled, *inputs), value_and_gradient(loss, *inputs))


@pytest.mark.parametrize("n", [5, 10_000])
def test_default_ranks_take_sixty_operations_and_never_read_a_number(n):
    x = torch.randn(3, n, device="meta", requires_grad=True)  # which has no numbers to read
    with Counter() as counter:
        soft_rank(x).sum().backward()
    assert counter.operations <= 60


class NoFloat64(TorchDispatchMode):
    """As on Apple's MPS."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, function
        return result


@every_loss
@pytest.mark.parametrize("indices", [False, True])
def test_losses_need_no_float64(loss, indices):
    x, labels, mask = arguments(7)
    inputs = x.detach().float().requires_grad_(), labels[:, 0] if indices else labels, mask
    with NoFloat64():
        found = value_and_gradient(loss, *inputs)
    assert_close(found, value_and_gradient(loss, *inputs), rtol=1e-3, atol=1e-4)


def test_spearman_tells_large_integer_labels_apart_without_float64():
    x, labels = torch.randn(2, 5), torch.rand(2, 5).argsort()
    with NoFloat64():
        assert_close(SpearmanLoss()(x, labels + 2**40), SpearmanLoss()(x, labels))


@pytest.mark.parametrize("method", ["odd_even", "bitonic"])
@pytest.mark.parametrize("n", [5, 10, 32])
def test_a_third_of_diffsorts_operations(method, n):
    (x, labels, _), network, truth = arguments(n), DiffSortNet(method, n), torch.rand(3, n, n).double()
    with Counter() as ours:
        RankingLoss(method)(x, labels).backward()
    with Counter() as peer:
        torch.nn.functional.binary_cross_entropy(network(x)[1], truth).backward()
    assert ours.operations <= peer.operations / 3

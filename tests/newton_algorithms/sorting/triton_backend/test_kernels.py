"""What the Triton kernels must do beyond the properties that they share with the CPU's."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from newton_algorithms import RankingLoss, RobustRankingLoss, soft_sort
from newton_algorithms._backends import kernels
from newton_algorithms.sorting._methods import Network

pytest.importorskip("triton")

from newton_algorithms.sorting._triton import dispatch, launch, network_loss, network_operators

cpu_loss = kernels("sorting", "cpu")[Network, "ranking_loss"]


def assert_near(actual, expected, tolerance):
    assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_without_spills(target):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py"), target], check=True, env=environment
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "n", "distribution"),
    [
        ("odd_even", 33, "cauchy"),
        ("odd_even", 128, "gaussian"),
        ("bitonic", 100, "logistic"),
        ("bitonic", 128, "optimal"),
    ],
)
def test_long_lists_that_are_far_from_sorted(trusted_kernels, name, n, distribution):
    x, labels, mask = 100 * torch.randn(2, n), torch.randint(n, (2, n)), torch.rand(2, n) < 0.95
    labels[0], mask[0] = -x[0].argsort().argsort(), True
    method = Network(name, 0.1, distribution)
    expected = cpu_loss(method, (x.cpu().double(), labels.cpu(), mask.cpu()), True, 1.0)
    found = dispatch.ranking_loss(method, (x, labels, mask), True, 1.0)
    assert_near(found[0], expected[0], 1e-5)
    assert_near(found[1], expected[1], 3e-5)


@pytest.mark.gpu
def test_longer_lists_go_to_the_definition(trusted_kernels, monkeypatch):
    for module in (network_loss, network_operators):
        monkeypatch.setattr(module, "launch", None)
    x, labels = torch.randn(2, 1, 129, dtype=torch.float64)
    expected = cpu_loss(Network("bitonic", 0.1, "cauchy"), (x.cpu(), labels.cpu(), None), False, 1.0)
    assert_near(RankingLoss("bitonic", reduction="none")(x, labels), expected[0], 1e-10)
    assert_close(soft_sort(x, "bitonic", temperature=1e-12), x.sort()[0])


@pytest.mark.gpu
def test_a_batch_may_take_several_turns_and_launches(triton_device, monkeypatch):
    monkeypatch.setattr(dispatch.verdicts, "trusts", lambda *_: True)
    monkeypatch.setattr(launch, "_MOST_PROGRAMS", 2)
    monkeypatch.setattr(network_loss, "_HESSIAN_ENTRIES_AT_ONCE", 9 * 7)
    x, labels, weights = *torch.randn(2, 13, 3, dtype=torch.float64), torch.randn(13).double().relu()
    found = RankingLoss().derivatives(x.T.contiguous().T, labels.T.contiguous().T)
    expected = cpu_loss(Network("odd_even", 0.1, "cauchy"), (x.cpu(), labels.cpu(), None), True, 1.0)
    x.zero_()  # before the Hessian is asked for
    for ours, theirs in zip(
        (*found[:2], found[2](weights)), (*expected[:2], expected[2](weights.cpu())), strict=True
    ):
        assert_near(ours, theirs, 1e-10)


class Launches(TorchDispatchMode):
    """Counts every dispatched operation but views and allocations, and stands in for a Triton kernel."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in function.__name__
        return function(*args, **(kwargs or {}))

    def __getitem__(self, grid):
        self.count += 1
        return lambda *args, **options: None


@pytest.mark.parametrize("method", ["odd_even", "bitonic"])
@pytest.mark.parametrize("n", [2, 5, 32, 33, 128])
@pytest.mark.parametrize(
    ("loss", "form"),
    [*product([RankingLoss, RobustRankingLoss], ["plain", "masked"]), (RankingLoss, "classes")],
)
def test_a_loss_and_its_gradient_take_twenty_launches_and_never_read_a_number(
    monkeypatch, loss, form, method, n
):
    with torch.device("meta"):  # which has no numbers to read
        x, labels = torch.randn(4096, n, requires_grad=True), torch.randint(n, (4096, n))
        labels = labels[:, 0] if form == "classes" else labels
        mask = torch.rand(4096, n) < 0.9 if form == "masked" else None
    monkeypatch.setattr("newton_algorithms.sorting._losses._list_loss.is_concrete", lambda x: True)
    monkeypatch.setitem(kernels("sorting", "meta"), (Network, "ranking_loss"), dispatch.ranking_loss)
    monkeypatch.setattr(dispatch.verdicts, "trusts", lambda *_: True)
    monkeypatch.setattr(network_loss, "network_loss", launches := Launches())
    loss(method)(x, labels, mask)  # the wiring is made once
    launches.count = 0
    with launches:
        loss(method)(x, labels, mask).backward()
    assert launches.count <= 20

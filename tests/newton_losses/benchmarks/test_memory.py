import numpy as np
import pytest
import torch
from diffsort import DiffSortNet

from newton_algorithms import RankingLoss
from newton_losses import NewtonLoss
from newton_losses.benchmarks.speed.memory import peak_bytes


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_the_peak_counts_what_is_held_at_once(ones):
    def one_after_another():
        return [ones(100_000).sum().item() for _ in range(3)]

    assert peak_bytes(one_after_another) == pytest.approx(ones(100_000).nbytes, rel=0.05)


def test_a_hessian_step_takes_a_quarter_of_diffsorts_memory():
    scores, labels = torch.randn(100, 32, requires_grad=True), torch.rand(100, 32)
    criterion, network = NewtonLoss(RankingLoss(), "hessian"), DiffSortNet("odd_even", 32)
    ours = peak_bytes(lambda: criterion(scores, labels).backward())
    assert ours < peak_bytes(lambda: network(scores)[1].sum().backward()) / 4


@pytest.mark.parametrize("damping", ["auto", 1e4, 1e-3])
def test_a_fisher_step_takes_ten_times_the_output(damping):
    y, q = torch.randn(64, 100_000, requires_grad=True), torch.randn(64, 100_000)
    criterion = NewtonLoss(lambda y: (y * q).sum(1), "fisher", damping)
    assert peak_bytes(lambda: torch.autograd.grad(criterion(y), y)) < 10 * y.nbytes

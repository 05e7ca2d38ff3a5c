"""No kernel reads or writes out of bounds, or depends on the order in which its threads run."""

import numpy as np
import pytest
import torch

from newton_algorithms import RankingLoss, TopKLoss, soft_permutation, soft_rank, soft_sort, soft_topk
from newton_losses._guard import WINDOW, Guard

pytest.importorskip("triton")

from newton_algorithms.sorting._triton import dispatch, launch
from newton_losses._guard.kernel import screen


class Accesses:
    """Watches the interpreter for what would fault or race on a GPU."""

    def __init__(self):
        self.launches = 0

    def start(self, name, arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        self.bounds = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        self.tape = self.bounds[2] if name.startswith(("network", "laplace")) else (0, 0)
        self.owners, self.since_barrier = {}, {}
        self.launches += 1

    def note(self, program, pointers, mask, stores):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].tolist()
        assert not stores or len(set(addresses)) == len(addresses), "two threads store to one address"
        for address in addresses:
            assert any(low <= address < high for low, high in self.bounds), "out of bounds"
            if stores:
                assert self.owners.setdefault(address, program) == program, "traffic between programs"
                assert address not in self.since_barrier, "a store needs a barrier"
            elif self.tape[0] <= address < self.tape[1]:
                assert self.owners.get(address) == program, "this program has not stored what it loads"
                assert not self.since_barrier.get(address), "a load needs a barrier"
            self.since_barrier[address] = stores


@pytest.fixture
def watch(triton_device, monkeypatch):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    def before(owner, name, action):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: (action(*args), original(*args, **kwargs))[1]
        )

    watch = Accesses()
    before(GridExecutor, "__call__", lambda grid, *arguments: watch.start(grid.fn.__name__, arguments))
    before(InterpreterBuilder, "create_barrier", lambda _: watch.since_barrier.clear())
    before(
        InterpreterBuilder,
        "create_masked_load",
        lambda b, to, mask, *_: watch.note(b.grid_idx, to, mask, False),
    )
    before(
        InterpreterBuilder,
        "create_masked_store",
        lambda b, to, _, mask, *__: watch.note(b.grid_idx, to, mask, True),
    )
    monkeypatch.setattr(dispatch.verdicts, "trusts", lambda *_: True)
    monkeypatch.setattr(launch, "_MOST_PROGRAMS", 2)
    return watch


@pytest.mark.parametrize("n", [3, 9])
def test_network_kernels(watch, n):
    batch = 9 if n == 3 else 1
    x, labels, mask = (
        torch.randn(batch, n, requires_grad=True),
        torch.randint(3, (batch, n)),
        torch.rand(batch, n) < 0.9,
    )
    RankingLoss("bitonic").derivatives(x, labels, mask)[2](torch.ones(batch))
    for operator in (soft_sort, soft_rank, soft_permutation):
        operator(x, "bitonic", mask=mask).sum().backward()
    TopKLoss(2, "bitonic")(x, labels, mask).backward()
    assert watch.launches == 11


def test_laplace_kernels(watch, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_tile", lambda n: 4)
    x, mask = torch.randn(3, 7), torch.rand(3, 7) < 0.9
    x[0, 1], x[0, 2], x[1, 1:], x[2, 0] = -torch.inf, torch.inf, torch.inf, 1e4
    x.requires_grad_()
    for result in (soft_sort(x, mask=mask), soft_rank(x), soft_topk(x, 2, mask=mask)):
        result.sum().backward()
    TopKLoss(2)(x, torch.arange(3)).backward()
    assert watch.launches == 9


@pytest.mark.parametrize("size", [1.0, 1e6])
def test_the_guard(watch, size):
    calm, rows = Guard((40.0,) * WINDOW, (0.0,) * WINDOW), size * torch.randn(3, 1500)
    assert screen(calm, rows, 1.0, None, True).rows.norm() < 130
    assert watch.launches == 2

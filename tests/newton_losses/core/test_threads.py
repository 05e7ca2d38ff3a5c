"""Every kernel gives the same numbers however many workers divide its batch."""

import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import RankingLoss, shortest_path, soft_rank, soft_shortest_path
from newton_losses.linalg import sqrtm

FUNCTIONS = {
    "laplace": soft_rank,
    "network": lambda x: soft_rank(x, "odd_even"),
    "softmax": lambda x: soft_rank(x, "soft_sort"),
    "softmax loss": lambda x: RankingLoss("soft_sort")(x, x.detach().flip(-1)),
    "projection": lambda x: soft_rank(x, "projection"),
    "dijkstra": lambda x: shortest_path(x) * x,
    "bellman-ford": lambda x: soft_shortest_path(x, loop="for"),
    "route flow": soft_shortest_path,
    "eigensolver": lambda x: sqrtm(x @ x.mT, ridge=1.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_threads_equal_one(name):
    x, before, results = (torch.rand(301, 6, 6) + 0.1).requires_grad_(), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            value = FUNCTIONS[name](x)
            results.append((value, torch.autograd.grad(value.square().sum(), x)[0]))
    finally:
        torch.set_num_threads(before)
    assert_close(*results)

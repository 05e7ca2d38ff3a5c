"""Round numbers land on the joints of piecewise formulas, where the slope must still be right."""

import pytest
import torch
from torch.testing import assert_close

import newton_algorithms as na
from newton_algorithms.sorting._methods import DISTRIBUTIONS
from newton_losses.benchmarks.naive import NaiveRankingLoss

SMOOTH_METHODS = [
    {"method": "laplace"},
    *({"method": "odd_even", "distribution": name} for name in DISTRIBUTIONS if name != "logistic_phi"),
]


def slopes(function, x):
    """By differences towards higher values, which need no autograd."""
    steps = 1e-7 * torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
    return torch.stack([(function(x + step) - function(x)) / 1e-7 for step in steps]).view_as(x)


@pytest.mark.parametrize("scores", [[0, 0, 0, 0], [0, 0.25, 0.5, 0.25], [1, -1, 0, 0], [2, 0, 1, 1]])
@pytest.mark.parametrize("options", SMOOTH_METHODS, ids=lambda options: list(options.values())[-1])
def test_sorting_definitions(options, scores):
    x, labels = torch.tensor(scores, dtype=torch.float64), torch.tensor([0, 2, 0, 1])
    options = options | {"temperature": 1.0}
    functions = [
        *(lambda x, f=f: f(x, **options) @ labels.double() for f in (na.soft_rank, na.soft_sort)),
        *(lambda x, f=f: f(**options)(x, labels) for f in (na.RankingLoss, na.NDCGLoss)),
        *(lambda x, k=k: na.TopKLoss(k, **options)(x, labels) for k in (1, 2)),
    ]
    for function in functions:
        assert_close(torch.func.grad(function)(x), slopes(function, x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("other", [5.0, -1.0])
def test_a_free_edge_keeps_its_gradient_beside_a_negative_one(other):
    graph = na.Graph([(0, 1), (1, 2), (0, 2), (2, 3)], 0, 2, directed=False)
    costs, route = torch.tensor([0.0, 1.0, 1.0, other]).double(), torch.tensor([1.0, 1, 0, 0]).double()

    def loss(costs):
        return na.RouteLoss(temperature=1.0)(costs, route, graph)

    leaf, expected = costs.clone().requires_grad_(), slopes(loss, costs)[0]
    assert_close(torch.autograd.grad(loss(leaf), leaf)[0][0], expected, atol=1e-5, rtol=0)
    assert_close(torch.func.grad(loss)(costs)[0], expected, atol=1e-5, rtol=0)


def test_the_published_loss_keeps_its_spike_where_an_entry_rounds_to_one():
    scores = torch.tensor([[1.75, 0.0]], requires_grad=True)
    NaiveRankingLoss("soft_sort")(scores, torch.tensor([[0, 1]])).backward()
    assert scores.grad.abs().max() > 1e4  # the true slope is 10

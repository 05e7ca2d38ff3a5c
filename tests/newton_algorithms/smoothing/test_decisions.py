"""SPO+, regret, maximisers, data for each instance, and recovery from negative costs."""

import math
from functools import partial
from itertools import product

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from newton_algorithms import (
    FenchelYoungLoss,
    Graph,
    Grid,
    RouteLoss,
    SmoothedSquaredError,
    SPOPlusLoss,
    blackbox,
    imle,
    numpy_solver,
    regret,
    shortest_path,
    smoothed,
)
from newton_losses import NewtonLoss

SUBSETS = np.array(list(product([0.0, 1.0], repeat=5)))
WEIGHTS = np.array([3.0, 1, 4, 2, 2])
PETERSEN = Graph.from_networkx(nx.petersen_graph())


def best_load(values, capacity, weights=WEIGHTS):
    allowed = SUBSETS[SUBSETS @ weights <= capacity]
    return allowed[(allowed @ values).argmax()]


knapsack = numpy_solver(best_load, dims=1)


def cheapest(costs):
    return costs == costs.amin(-1, keepdim=True)


def gradient(loss, costs, *args, **kwargs):
    torch.manual_seed(1)
    costs = costs.detach().requires_grad_()
    return torch.autograd.grad(loss(costs, *args, **kwargs).mean(), costs)[0]


def estimators(solver, **sense):
    """Each as a loss of (costs, true solution, *instance)."""

    def squared(wrapped):
        return lambda costs, truth, *args, **kwargs: (wrapped(costs, *args, **kwargs) - truth).square().sum()

    return {
        "fenchel-young": FenchelYoungLoss(solver, **sense),
        "blackbox": squared(blackbox(solver, **sense)),
        "imle": squared(imle(solver, samples=2, **sense)),
        "smoothed": SmoothedSquaredError(smoothed(solver, sigma=0.5, dims=1)),
    }


@given(st.integers(0, 2**31), st.booleans())
def test_spo_plus_and_regret_equal_their_definitions(seed, maximize):
    rng, sign = np.random.default_rng(seed), 1 if maximize else -1
    (predicted, true), capacities = rng.normal(size=(2, 4, 5)), rng.integers(2, 9, 4)
    solver = knapsack if maximize else numpy_solver(lambda c, capacity: best_load(-c, capacity), dims=1)
    arguments = [torch.from_numpy(x) for x in (sign * predicted, sign * true, capacities)]
    criterion = SPOPlusLoss(solver, maximize=maximize, reduction="none")
    losses, regrets = criterion(*arguments), regret(solver, *arguments, maximize=maximize)
    optima = []
    for p, c, capacity, loss, found in zip(predicted, true, capacities, losses, regrets, strict=True):
        allowed = SUBSETS[capacity >= SUBSETS @ WEIGHTS]
        best = best_load(c, capacity)
        optima.append(c @ best)
        assert loss.item() == pytest.approx((allowed @ (2 * p - c)).max() - 2 * p @ best + c @ best)
        assert found.item() == pytest.approx(c @ (best - best_load(p, capacity)))
        assert found <= loss + 1e-12
    assert_close(criterion(*arguments, true_solution=solver(*arguments[1:])), losses)
    if any(optima):
        relative = regret(solver, *arguments, maximize=maximize, relative=True)
        assert relative.item() == pytest.approx(regrets.sum().item() / sum(optima))


@pytest.mark.parametrize("shape", [(15,), (3, 15)])
def test_spo_plus_bounds_regret_on_a_graph_with_cycles_and_a_wall(shape):
    trips, true = PETERSEN.between([0, 1, 2], [7, 8, 9]), torch.rand(shape).double()
    true[..., 3] = math.inf
    predicted = torch.randn(shape).double().masked_fill(true.isinf(), 1e3).requires_grad_()
    loss = partial(SPOPlusLoss(shortest_path, reduction="none"), true_costs=true, graph=trips)
    assert (loss(predicted) >= regret(shortest_path, predicted, true, trips)).all()
    assert not SPOPlusLoss(shortest_path)(true, true, trips)
    assert torch.autograd.gradcheck(loss, predicted)
    assert torch.autograd.gradgradcheck(loss, predicted)
    assert_close(torch.func.grad(lambda p: loss(p).mean())(predicted), gradient(loss, predicted))


@pytest.mark.parametrize("method", ["fenchel-young", "blackbox", "imle"])
@pytest.mark.parametrize("kind", ["any costs", "negated paths"])
def test_a_maximiser_mirrors_a_minimiser(method, kind):
    minimiser = partial(shortest_path, graph=PETERSEN.between(0, 7)) if kind == "negated paths" else cheapest
    costs, truth = torch.rand(6, 15), minimiser(torch.rand(6, 15)).float()
    mirrored = gradient(estimators(lambda s: minimiser(-s), maximize=True)[method], -costs, truth)
    assert mirrored.any()
    assert_close(-mirrored, gradient(estimators(minimiser)[method], costs, truth))


@pytest.mark.parametrize("method", list(estimators(cheapest)))
def test_each_instances_data_reaches_its_own_problem(method):
    values, capacities, weights = torch.rand(10, 5), torch.arange(10), torch.randint(1, 4, (10, 5))

    def by_hand(values):
        return np.array([best_load(*x) for x in zip(values.numpy(), range(10), weights.numpy(), strict=True)])

    truth = knapsack(torch.rand(10, 5), capacities, weights=weights)
    found = gradient(estimators(knapsack, maximize=True)[method], values, truth, capacities, weights=weights)
    assert found.any()
    assert_close(found, gradient(estimators(by_hand, maximize=True)[method], values, truth))


def test_numpy_solver_shares_what_is_no_tensor_and_broadcasts_what_is():
    values, capacities = torch.rand(5, 5), torch.tensor([2, 4, 6, 8, 9])
    assert torch.equal(knapsack(values, capacities, WEIGHTS), knapsack(values, capacities))
    assert torch.equal(knapsack(values, torch.tensor(4)), knapsack(values, 4))
    assert torch.equal(knapsack(values[:1], capacities), knapsack(values[:1].repeat(5, 1), capacities))
    with pytest.raises(ValueError, match=r"argument 'weights' has shape \(5,\).*NumPy array"):
        knapsack(values[:3], 4, weights=torch.from_numpy(WEIGHTS))


@pytest.mark.parametrize("shape", [(15,), (2, 1, 15)])
@pytest.mark.parametrize("multiplicative", [False, True])
def test_shared_costs_give_the_same_loss_with_sparse_and_dense_solutions(shape, multiplicative):
    trips, costs = PETERSEN.between([0, 1, 2], [7, 8, 9]), torch.randn(shape).double().requires_grad_()
    truth, results = shortest_path(torch.rand(shape), trips, sparse=True), []
    for solver in (shortest_path, lambda c, graph: shortest_path(c, graph)):
        torch.manual_seed(1)
        loss = FenchelYoungLoss(solver, multiplicative=multiplicative, reduction="none")(costs, truth, trips)
        (first,) = torch.autograd.grad(loss.sum(), costs, create_graph=True)
        results.append((loss, first, torch.autograd.grad(first.square().sum(), costs)[0]))
    assert results[0][0].shape == truth.shape[:-1]
    assert_close(*results)


@pytest.mark.parametrize("method", ["blackbox", "imle", "smoothed"])
def test_trips_may_share_costs_under_every_estimator(method):
    trips, costs = PETERSEN.between([0, 1, 2], [7, 8, 9]), 1 + torch.rand(15)
    truth = shortest_path(1 + 9 * shortest_path(costs, trips), trips)
    loss = estimators(shortest_path)[method]
    if method == "imle":  # trips that share costs share its noise, so draw none
        loss = lambda c, y, graph: (imle(shortest_path, sigma=1e-9)(c, graph) - y).square().sum()  # noqa: E731
    found = gradient(loss, costs, truth, trips)
    assert found.any()
    assert_close(found, gradient(loss, costs.repeat(3, 1), truth, trips).sum(0))


@pytest.mark.parametrize("method", ["fenchel-young", "lambda", "spo+", "route", "imle"])
@pytest.mark.parametrize("layout", ["grid", "undirected", "acyclic"])
def test_training_recovers_from_negative_predictions(method, layout):
    graph = Grid(4) if layout == "grid" else Graph(PETERSEN.edges, 0, 7, directed=layout == "acyclic")
    true = 0.1 + torch.rand((8, 3, 3) if layout == "grid" else (8, 15))
    truth, costs = shortest_path(true, graph), (-2 - torch.rand_like(true)).requires_grad_()
    loss = {
        "fenchel-young": lambda: FenchelYoungLoss(shortest_path, samples=2)(costs, truth, graph),
        "lambda": lambda: FenchelYoungLoss(lambda c: shortest_path(c, graph), samples=2)(costs, truth),
        "spo+": lambda: SPOPlusLoss(shortest_path)(costs, true, graph),
        "route": lambda: RouteLoss()(costs, truth, graph),
        "imle": lambda: (imle(shortest_path)(costs, graph) - truth).square().sum(),
    }[method]
    optimizer = torch.optim.Adam([costs], 0.2)
    assert regret(shortest_path, costs, true, graph).any()
    for _ in range(150 if method == "imle" else 40):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert not regret(shortest_path, costs, true, graph).any()


def test_a_maximiser_that_takes_no_negative_values_recovers_too():
    solver, values = numpy_solver(best_load, dims=1, nonnegative=True), -torch.ones(5)
    truth = torch.tensor([1.0, 1, 0, 0, 0])
    assert_close(gradient(FenchelYoungLoss(solver, maximize=True, sigma=0.01), values, truth, 4), -truth)


def test_a_solver_behind_numpy_still_gets_no_negative_noise():
    costs, truth = torch.zeros(2, 3, 3), shortest_path(torch.rand(2, 3, 3))
    hidden = FenchelYoungLoss(lambda c: shortest_path(torch.from_numpy(c.numpy())))
    assert_close(gradient(hidden, costs, truth), gradient(FenchelYoungLoss(shortest_path), costs, truth))


@pytest.mark.parametrize("wrap", [blackbox, imle])
@pytest.mark.parametrize("solver", [shortest_path, lambda c: shortest_path(c)])
def test_the_default_step_is_free_of_the_losss_scale_and_the_batch(wrap, solver):
    costs, truth = 0.5 + torch.rand(64, 6, 6), shortest_path(torch.rand(64, 6, 6))
    path = wrap(solver) if wrap is blackbox else wrap(solver, sigma=1e-9)

    def loss(costs, scale=1.0):
        return scale * (path(costs) - truth[: len(costs)]).square().mean()

    expected = gradient(loss, costs)
    assert expected.flatten(1).any(1).float().mean() > 0.8
    for scale in (2.0**-60, 2.0**16, 2.0**80):
        assert_close(gradient(loss, costs, scale) / scale, expected, atol=1e-9, rtol=1e-5)
    assert_close(gradient(loss, costs[:4]) / 16, expected[:4], atol=1e-9, rtol=1e-5)
    assert_close(gradient(loss, costs * 1024) * 1024, expected, atol=1e-9, rtol=1e-5)
    assert not gradient(loss, costs, 0.0).any()


@pytest.mark.parametrize("wall", [1e6, math.inf])
def test_the_default_step_ignores_walls_and_survives_zero_costs(wall):
    costs = torch.tensor([[1.0, 1.1, 1.2, wall], [0, 0, 0, 0]])
    found = gradient(lambda c: blackbox(lambda c: torch.eye(4)[c.argmin(-1)])(c)[:, 0].sum(), costs)
    assert_close(found, torch.tensor([[-1 / 1.1, 1 / 1.1, 0, 0], [-1, 1, 0, 0]]))


@pytest.mark.parametrize(
    "options",
    [{"sigma": torch.tensor([0.5, 0.0, 0.2, 1.0])}, {"multiplicative": True}],
    ids=["tensor", "product"],
)
@pytest.mark.parametrize("method", ["fenchel-young", "smoothed"])
def test_the_wrapper_gets_autograds_hessian_under_any_noise(method, options):
    costs, truth = 1 + torch.rand(6, 4).double(), torch.eye(4)[torch.randint(4, (6,))].double()
    costs[0, 0] = 0
    loss = FenchelYoungLoss(cheapest, dims=1, **options)
    if method == "smoothed":
        loss = SmoothedSquaredError(smoothed(cheapest, dims=1, **{"sigma": 0.5} | options))
    fused, traced = (NewtonLoss(f, "hessian", 1.0) for f in (loss, lambda *args: loss(*args)))
    assert_close(gradient(fused, costs, truth), gradient(traced, costs, truth))


def test_a_loss_that_would_be_negative_names_its_causes():
    costs, truth = 1 + torch.rand(3, 4, 4), shortest_path(torch.rand(3, 4, 4))
    truth[1] = 0
    with pytest.raises(ValueError, match=r"true_solution\[1\].*no feasible solution"):
        FenchelYoungLoss(shortest_path)(costs, truth)
    assert FenchelYoungLoss(shortest_path, exact=False, reduction="none")(costs, truth)[1] < 0
    values, true = torch.rand(2, 20, 5)
    for call in (
        lambda: FenchelYoungLoss(knapsack)(values, knapsack(true, 5), 5),
        lambda: SPOPlusLoss(knapsack)(values, true, 5),
        lambda: regret(knapsack, values, true, 5),
    ):
        with pytest.raises(ValueError, match="maximize=True"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smoothed(abs, sigma=torch.tensor([-1.0])), "at least 0"),
        (lambda: smoothed(abs, sigma=torch.ones(1, requires_grad=True)), "no gradient"),
        (lambda: smoothed(abs, sigma=torch.ones(3))(torch.ones(2)), "does not broadcast"),
        (lambda: SPOPlusLoss(cheapest)(torch.ones(2, 3), torch.ones(2, 1)), "true_costs must have the shape"),
        (lambda: regret(shortest_path, torch.ones(2, 2), -torch.ones(2, 2)), "negative"),
        (lambda: blackbox(lambda c: shortest_path(c))(-torch.ones(2, 2)), "negative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("shape", [(15,), (3, 15)])
@pytest.mark.parametrize("curvature", ["fisher", "hessian"])
def test_the_wrapper_passes_trips_on(curvature, shape):
    trips, (costs, true) = PETERSEN.between([0, 1, 2], [7, 8, 9]), torch.randn(2, *shape).double().exp()
    for loss, label in (
        (FenchelYoungLoss(shortest_path, dims=1), shortest_path(true, trips, sparse=True)),
        (SPOPlusLoss(shortest_path, dims=1), true),
    ):
        expected = gradient(loss, costs, label, trips)
        assert expected.any()
        assert_close(1e9 * gradient(NewtonLoss(loss, curvature, 1e9), costs, label, trips), expected)


@pytest.mark.parametrize("method", ["spo+", "blackbox"])
def test_compiles_whole_with_each_trips_ends(method):
    trips, (costs, true) = PETERSEN.between([0, 1, 2], [7, 8, 9]), torch.rand(2, 3, 15)
    spo_plus, path = SPOPlusLoss(shortest_path), blackbox(shortest_path)

    def loss(costs):
        return spo_plus(costs, true, trips) if method == "spo+" else (path(costs, trips) * true).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(gradient(compiled, costs), gradient(loss, costs))

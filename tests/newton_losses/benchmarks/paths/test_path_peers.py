import networkx as nx
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from newton_algorithms import (
    Graph,
    Grid,
    RouteLoss,
    SPOPlusLoss,
    numpy_solver,
    regret,
    shortest_path,
    soft_shortest_path,
)
from newton_losses.benchmarks.paths.roads import random_ends, road_network
from newton_losses.benchmarks.speed.path_peers import (
    ScipyPaths,
    ScipyTrips,
    UnfusedRoutes,
    plain_regret,
    plain_spo_plus,
    scipy_assignments,
    scipy_distances,
    unfused_soft_path,
)
from newton_losses.benchmarks.speed.path_steps import deferred

PETERSEN = Graph.from_networkx(nx.petersen_graph(), 0, 7)


@pytest.mark.parametrize(
    ("graph", "shape", "one_call"),
    [(Grid(), (5, 7), False), (Grid(4), (5, 7), True), (PETERSEN, (15,), False)],
)
def test_the_peers_do_the_same_work(graph, shape, one_call):
    costs = torch.rand(9, *shape)
    assert torch.equal(ScipyPaths(graph, costs, one_call=one_call)(costs), shortest_path(costs, graph))
    assert_close(unfused_soft_path(costs, graph, 14, "for"), soft_shortest_path(costs, graph, steps=14))


@pytest.mark.parametrize(("graph", "shape"), [(Grid(), (5, 7)), (PETERSEN, (15,))])
def test_the_unfused_routes_are_ours(graph, shape):
    costs = torch.rand(9, *shape, dtype=torch.float64, requires_grad=True)
    peer, routes = UnfusedRoutes(graph, costs), shortest_path(torch.rand_like(costs), graph)
    assert_close(peer.flow(costs), soft_shortest_path(costs, graph))
    assert_close(peer.loss(costs, routes), RouteLoss()(costs, routes, graph))


@pytest.mark.parametrize(("rows", "sources"), [(9, 9), (1, 9), (1, 1)])
def test_scipy_takes_the_same_trips(rows, sources):
    costs, ends = torch.rand(rows, 15), (torch.randint(10, (sources,)), torch.randint(10, (9,)))
    assert torch.equal(
        ScipyTrips(PETERSEN, costs)(costs, *ends), shortest_path(costs, PETERSEN.between(*ends))
    )
    costs, ends = torch.rand(rows, 5, 7), (torch.randint(5, (sources, 2)), torch.randint(5, (9, 2)))
    assert torch.equal(ScipyTrips(Grid(), costs)(costs, *ends), shortest_path(costs, Grid(8, *ends)))


def test_the_plain_formulas_are_ours():
    predicted, true = (1 + torch.rand(9, 5, 5)).requires_grad_(), 1 + torch.rand(9, 5, 5)
    solver = ScipyPaths(Grid(), true)
    assert_close(plain_regret(solver, predicted, true), regret(shortest_path, predicted, true))
    losses = plain_spo_plus(solver, predicted, true), SPOPlusLoss(shortest_path)(predicted, true)
    assert_close(*(torch.autograd.grad(loss, predicted) for loss in losses))
    assert torch.equal(scipy_assignments(true), numpy_solver(linear_sum_assignment, dims=2)(true))


def test_a_case_is_built_once_on_its_first_call_and_on_the_device_of_its_listing():
    built = []

    def build():
        built.append(torch.empty(0).device.type)
        return int, float

    with torch.device("meta"):
        case = deferred("ours", "peer", build)
    assert not built
    assert (case.ours(), case.peer(), built) == (0, 0.0, ["meta"])


def test_scipy_measures_the_same_roads():
    roads = road_network(100)
    origins, destinations = random_ends(roads, 20, seed=0)
    distances = scipy_distances(roads.graph)(origins)
    paths = shortest_path(roads.graph.costs, roads.graph.between(origins, destinations))
    assert_close(paths @ roads.graph.costs, distances[origins.unique(return_inverse=True)[1], destinations])

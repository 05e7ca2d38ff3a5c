import networkx as nx
import pytest
import torch
from torch.testing import assert_close

from newton_algorithms import Graph, Grid, shortest_path, soft_shortest_path
from newton_losses.benchmarks.paths.roads import random_ends, road_network
from newton_losses.benchmarks.speed.path_peers import ScipyPaths, scipy_distances, unfused_soft_path

PETERSEN = Graph.from_networkx(nx.petersen_graph(), 0, 7)


@pytest.mark.parametrize(
    ("graph", "shape", "one_call"),
    [(Grid(), (5, 7), False), (Grid(4), (5, 7), True), (PETERSEN, (15,), False)],
)
def test_the_peers_do_the_same_work(graph, shape, one_call):
    costs = torch.rand(9, *shape)
    assert torch.equal(ScipyPaths(graph, costs, one_call=one_call)(costs), shortest_path(costs, graph))
    assert_close(unfused_soft_path(costs, graph, 14, "for"), soft_shortest_path(costs, graph, steps=14))


def test_scipy_measures_the_same_roads():
    roads = road_network(100)
    origins, destinations = random_ends(roads, 20, seed=0)
    distances = torch.from_numpy(scipy_distances(roads.graph)(origins))
    paths = shortest_path(roads.graph.costs, roads.graph.between(origins, destinations))
    assert_close(paths @ roads.graph.costs, distances[origins.unique(return_inverse=True)[1], destinations])

"""Each problem with its own ends, and the ways to build graphs and labels."""

import math
from functools import partial
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from newton_algorithms import (
    FenchelYoungLoss,
    Graph,
    Grid,
    RouteLoss,
    SPOPlusLoss,
    regret,
    shortest_path,
    soft_shortest_path,
)
from newton_losses.benchmarks.speed.memory import peak_bytes

PETERSEN = Graph.from_networkx(nx.petersen_graph())


@pytest.fixture(params=["exact", "flow", "bellman-ford"])
def solver(request):
    if request.param == "exact":
        return shortest_path
    return partial(soft_shortest_path, temperature=0.3, loop="for" if request.param != "flow" else None)


@pytest.mark.parametrize("batch", [(), (6,), (2, 1), (2, 6)])
@pytest.mark.parametrize("is_grid", [False, True])
def test_own_ends_equal_a_loop(solver, batch, is_grid):
    shape, layout = ((4, 5), partial(Grid, 8)) if is_grid else ((15,), PETERSEN.between)
    sources, targets = torch.randint(-4, 4, (2, 6, 2)) if is_grid else torch.randint(4, (2, 6))
    costs = torch.rand(*batch, *shape, dtype=torch.float64, requires_grad=True)
    together = solver(costs, layout(sources, targets))
    rows = costs.expand(together.shape).unbind(-1 - len(shape))
    ends = zip(rows, sources.tolist(), targets.tolist(), strict=True)
    alone = torch.stack([solver(row, layout(*pair)) for row, *pair in ends], -1 - len(shape))
    assert_close(together, alone)
    if together.requires_grad:
        assert_close(*(torch.autograd.grad(x.square().sum(), costs) for x in (together, alone)))


@pytest.mark.parametrize("kind", ["distinct", "zeros and ties", "rounded ties", "walls", "scales"])
@pytest.mark.parametrize("layout", ["grid", "undirected", "directed"])
def test_many_targets_of_one_source_get_the_paths_that_they_get_alone(kind, layout):
    g = nx.convert_node_labels_to_integers(nx.grid_2d_graph(7, 7))
    graph = Graph(
        [*g.edges, *g.edges][:-70] if layout == "undirected" else g.to_directed().edges,
        directed=layout == "directed",
    )
    between = partial(Grid, 8) if layout == "grid" else graph.between
    costs = torch.rand(20, 1, 1, *((7, 7) if layout == "grid" else graph.costs.shape), dtype=torch.float64)
    costs = {
        "zeros and ties": (3 * costs).floor(),
        "rounded ties": (9 * costs).ceil() / 10,
        "walls": costs.index_fill(-1, torch.tensor([6]), math.inf),
        "scales": 10 ** (40 * costs - 20),
    }.get(kind, costs)
    nodes = torch.cartesian_prod(torch.arange(7), torch.arange(6)) if layout == "grid" else torch.arange(42)
    sources, targets = nodes[[0, 24], None], nodes[10:34]
    alone = shortest_path(costs.expand(-1, 2, 24, *costs.shape[3:]).contiguous(), between(sources, targets))
    assert torch.equal(shortest_path(costs, between(sources, targets)), alone)
    assert torch.equal(shortest_path(costs, between(sources, targets), sparse=True).to_dense(), alone)


@pytest.mark.parametrize(("wall", "index"), [(0, 0), (15, 15)])
def test_an_unreachable_target_among_many_is_named(wall, index):
    costs = torch.rand(16).index_fill(0, torch.tensor(wall), math.inf).view(4, 4)
    with pytest.raises(ValueError, match=rf"unreachable in problem \[{index}\]"):
        shortest_path(costs, Grid(target=torch.cartesian_prod(torch.arange(4), torch.arange(4))))


def test_ends_may_be_lists_arrays_or_a_data_loaders_tensors():
    costs, pairs = torch.rand(15), [(0, 7), (3, 3), (9, 1)]
    expected = torch.stack([shortest_path(costs, PETERSEN.between(*pair)) for pair in pairs])
    (loaded,) = DataLoader(pairs, batch_size=3)
    for ends in (loaded, np.array(pairs).T, [[0, 3, 9], [7, 3, 1]], [list(x) for x in loaded]):
        assert torch.equal(shortest_path(costs, PETERSEN.between(*ends)), expected)
    assert torch.equal(shortest_path(costs, PETERSEN.between(loaded[0][0], np.int64(7))), expected[0])
    assert shortest_path(costs, PETERSEN.between([], [])).shape == (0, 15)

    lattice = Graph.from_networkx(nx.grid_2d_graph(2, 2)).between((0, 0), [(0, 1), (1, 0)])
    assert lattice.route(shortest_path(lattice.costs, lattice)) == [[(0, 0), (0, 1)], [(0, 0), (1, 0)]]


@pytest.mark.parametrize("steps", [None, 9])
def test_a_soft_path_may_be_changed_in_place(steps):
    costs = torch.rand(2, 4, 4, requires_grad=True)
    changed, copied = (
        soft_shortest_path(costs, steps=steps).mul_(2),
        2 * soft_shortest_path(costs, steps=steps),
    )
    assert_close(*(torch.autograd.grad(x.square().sum(), costs) for x in (changed, copied)))


def test_ends_may_be_mapped_over():
    costs, goals = torch.rand(3, 2, 4, 4), torch.randint(4, (3, 2))
    for solver in (shortest_path, soft_shortest_path):
        mapped = torch.vmap(lambda c, goal, f=solver: f(c, Grid(target=goal)))(costs, goals)
        assert_close(mapped, solver(costs, Grid(target=goals[:, None])))


def test_an_unreachable_pair_is_named(solver):
    cycle = Graph([(0, 1), (1, 0), (1, 2)], directed=True)
    for graph in (cycle, Graph([(0, 1), (1, 2), (3, 2)], directed=True), Graph([(0, 1)] * 3, nodes=[2])):
        with pytest.raises(ValueError, match=r"unreachable in problem \[2\]"):
            solver(torch.ones(3), graph.between([0, 0, 2, 1], 1))


def test_sparse_paths_equal_dense_ones_however_long():
    line = Graph(nx.path_graph(900).edges).between(torch.arange(40), 899 - torch.arange(40) % 3)
    maps, grid = torch.rand(3, 1, 5, 5), Grid(target=torch.randint(5, (4, 2)))
    for problem in ((line.costs, line), (maps, grid)):
        assert torch.equal(shortest_path(*problem, sparse=True).to_dense(), shortest_path(*problem))


def test_a_large_graph_keeps_its_labels():
    nodes = torch.randperm(9000).tolist()
    line = Graph(pairwise(nodes), nodes=range(9000)).between(nodes[5], nodes[8])
    path = shortest_path(line.costs, line)
    assert path.nonzero().flatten().tolist() == [5, 6, 7]
    assert line.route(path) == nodes[5:9]
    assert torch.equal(line.mask(nodes[5:9]).double(), path)


@pytest.mark.parametrize("name", ["route", "fenchel-young", "spo+", "regret"])
def test_shared_costs_need_no_memory_of_trips_times_edges(name):
    nodes, count = 10_000, 1000
    sources = torch.randint(nodes - 5, (count,))
    trips = Graph(nx.path_graph(nodes).edges).between(sources, sources + 5)
    costs, true = (1 + torch.rand(nodes - 1)).requires_grad_(), 1 + torch.rand(nodes - 1)
    labels = shortest_path(true, trips, sparse=True)
    step = {
        "route": lambda: RouteLoss(reduction="none")(costs, labels, trips).backward(torch.rand(count)),
        "fenchel-young": lambda: FenchelYoungLoss(shortest_path, samples=2)(costs, labels, trips).backward(),
        "spo+": lambda: SPOPlusLoss(shortest_path)(costs, true, trips).backward(),
        "regret": lambda: regret(shortest_path, costs, true, trips),
    }[name]
    assert peak_bytes(step) < nodes * count  # a quarter of one dense batch of paths


@pytest.mark.parametrize("sparse", [False, True])
def test_routes_of_different_lengths_become_labels(sparse):
    trips = PETERSEN.between([0, 1, 2], [7, 1, 9])
    paths = shortest_path(torch.rand(15), trips)
    labels = PETERSEN.masks(trips.route(paths), sparse=sparse)
    assert labels.is_sparse == sparse
    assert torch.equal(labels.to_dense(), paths)
    padded = torch.tensor([[0, 1, 2], [0, 1, 1]])
    assert torch.equal(PETERSEN.masks(padded), PETERSEN.masks([[0, 1, 2], [0, 1]]))
    cells = Grid().masks([[(0, 0), (1, 1)], np.array([(1, 0)])], (2, 2), sparse=sparse)
    assert cells.to_dense().tolist() == [[[1, 0], [0, 1]], [[0, 0], [1, 0]]]


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("costs", [(9, 2, 5), (2, 2, 2), (3, 2, 2)])
def test_a_label_marks_the_parallel_edge_that_the_solver_takes(costs, directed):
    graph = Graph([(0, 1), (0, 1) if directed else (1, 0), (0, 1)], 0, 1, directed=directed, costs=costs)
    assert graph.mask([0, 1]).argmax() == np.argmin(costs)
    assert torch.equal(graph.mask([0, 1]).double(), shortest_path(graph.costs, graph))
    assert graph.mask([0, 1], costs=torch.tensor([2, 2, 1])).tolist() == [0, 0, 1]


def test_networkx_weights():
    g = nx.Graph([(0, 1, {"length": 2}), (1, 2, {"length": 3}), (0, 2, {})])
    assert Graph.from_networkx(g).costs.tolist() == [1, 1, 1]
    assert Graph.from_networkx(g, weight="length").costs.tolist() == [2, 1, 3]
    assert Graph.from_networkx(g, weight=lambda u, v, d: d.get("length")).costs.tolist() == [2, math.inf, 3]
    multi = nx.MultiGraph([(0, 1, {"length": 2}), (0, 1, {"length": 3})])
    by_key = Graph.from_networkx(multi, weight=lambda u, v, keys: min(d["length"] for d in keys.values()))
    assert by_key.costs.tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"no edge has the attribute 'lenght'.*\['length'\]"):
        Graph.from_networkx(g, weight="lenght")


def test_scipy_entries_merge_as_in_scipy():
    entries = scipy.sparse.coo_array(([1.0, 4, 2, 5, 9], ([1, 0, 1, 2, 0], [2, 1, 2, 1, 2])), shape=(3, 3))
    for directed, edges, costs in (
        (True, [(1, 2), (0, 1), (2, 1), (0, 2)], [3, 4, 5, 9]),
        (False, [(1, 2), (0, 1), (0, 2)], [3, 4, 9]),
    ):
        graph = Graph.from_scipy(entries, 0, 2, directed=directed)
        assert (graph.edges, graph.costs.tolist()) == (edges, costs)
        assert shortest_path(graph.costs, graph) @ graph.costs == 7
    assert Graph.from_scipy(scipy.sparse.csr_array((2, 2))).edges == []


def test_an_edge_index_is_read_by_columns():
    index, edges = torch.tensor([[0, 1, 2, 0], [1, 2, 3, 3]]), [(0, 1), (1, 2), (2, 3), (0, 3)]
    for given in (index, index.numpy(), tuple(index), index.tolist()):
        assert (Graph(given).edges, Graph(given).directed) == (edges, True)
    for given in (index.T, index.T.numpy(), zip(*index, strict=True)):
        assert Graph(given).edges == edges
    assert Graph(index[:, :3]).edges == edges[:3]
    assert not Graph(index, directed=False).directed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Graph(torch.tensor([[0, 1], [1, 2]])), "2×2"),
        (lambda: Graph([(0, 1)], 0), "both a source and a target"),
        (lambda: shortest_path(torch.ones(15), PETERSEN), "no ends"),
        (lambda: PETERSEN.between([0, 1, 77], 2), r"unknown node 77 at source\[2\]"),
        (lambda: PETERSEN.between((0, 1), 2), "tuple is one label"),
        (lambda: PETERSEN.between([0, 1], [1, 2, 3]), "broadcast"),
        (lambda: shortest_path(torch.ones(3, 15), PETERSEN.between([0, 1], 2)), "do not broadcast"),
        (lambda: PETERSEN.masks([[0, 1], [0, 2]]), "from 0 to 2 in route 1"),
        (lambda: Grid(4).masks([[(0, 0), (1, 1)]], (2, 2)), "no move leads"),
        (lambda: Grid().masks([[(0, 2)]], (2, 2)), "outside"),
        (lambda: Grid(source=torch.zeros(3, 2)), "integers"),
        (lambda: Grid(source=[torch.arange(2), torch.arange(2)]), "torch.stack"),
        (lambda: Grid(source=[(0, 0)] * 2, target=[(0, 0)] * 3), "broadcast"),
        (
            lambda: shortest_path(torch.ones(2, 2), Grid(target=[(0, 0), (0, 2)])),
            r"target\[1\] \(0, 2\) lies",
        ),
        (lambda: shortest_path(torch.tensor([-math.inf]), Graph([(0, 1)], 0, 1, directed=True)), "finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

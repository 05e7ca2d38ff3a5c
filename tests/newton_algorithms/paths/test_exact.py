import math

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

from newton_algorithms import Graph, Grid, shortest_path

seeds = st.integers(0, 2**31)


def hard_costs(rng, shape):
    """Smooth, full of ties and zeros, or spread over 25 orders of magnitude."""
    return [rng.random(shape), rng.integers(0, 3, shape) * 1.0, 10 ** rng.uniform(-10, 15, shape)][
        rng.integers(3)
    ]


def lattice(height, width, neighbours):
    g = nx.grid_2d_graph(height, width)
    if neighbours == 8:
        g.add_edges_from(((r, c), (r + 1, c + d)) for r, c in list(g) for d in (-1, 1) if (r + 1, c + d) in g)
    return g


@given(seeds, st.integers(1, 9), st.integers(1, 9), st.sampled_from([4, 8]))
def test_grid_costs_equal_networkx(seed, height, width, neighbours):
    rng = np.random.default_rng(seed)
    costs, g = hard_costs(rng, (3, height, width)), lattice(height, width, neighbours)
    source, target = (tuple(map(int, rng.integers((height, width)))) for _ in range(2))
    paths = shortest_path(torch.from_numpy(costs), Grid(neighbours, source, target)).numpy()
    for cost, path in zip(costs, paths, strict=True):
        best = cost[source] + nx.dijkstra_path_length(g, source, target, lambda u, v, _, c=cost: c[v])
        assert (cost * path).sum() == pytest.approx(best, rel=1e-13)
        marked = g.subgraph(cell for cell in g if path[cell])
        assert nx.is_connected(marked)
        assert {source, target} <= set(marked)


@given(seeds, st.sampled_from([nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph]))
def test_graph_costs_equal_networkx(seed, kind):
    rng = np.random.default_rng(seed)
    labels = [("town", i) if i % 2 else f"n{i}" for i in range(25)]
    g = kind()
    g.add_nodes_from(labels)
    g.add_edges_from((labels[u], labels[v]) for u, v in rng.integers(25, size=(70, 2)))
    for (*_, attributes), cost in zip(g.edges(data=True), hard_costs(rng, 70), strict=False):
        attributes["weight"] = cost
    for target, best in list(nx.single_source_dijkstra_path_length(g, labels[0]).items())[::6]:
        graph = Graph.from_networkx(g, labels[0], target)
        path = shortest_path(graph.costs, graph)
        assert graph.edges == list(g.edges)
        assert (path @ graph.costs).item() == pytest.approx(best, rel=1e-13)
        assert nx.is_simple_path(g, graph.route(path))


@given(seeds, st.sampled_from(["csr", "csc", "coo"]), st.booleans())
def test_graph_costs_equal_scipy(seed, layout, directed):
    adjacency = scipy.sparse.random_array((80, 80), density=0.08, format=layout, random_state=seed)
    best = dijkstra(adjacency, directed=directed, indices=0)
    target = int(np.where(np.isfinite(best), best, -1).argmax())
    graph = Graph.from_scipy(adjacency, 0, target, directed=directed)
    costs = torch.from_numpy(adjacency.data) if directed else graph.costs
    path = shortest_path(costs, graph)
    assert (path @ costs).item() == pytest.approx(best[target], rel=1e-13)


def test_float32_costs_are_summed_without_rounding():
    graph = Graph([(0, 1), (1, 2), (1, 3), (3, 2), (2, 4)], 0, 4)
    assert graph.route(shortest_path(torch.tensor([1e9, 3, 1, 1, 1e9]), graph)) == [0, 1, 3, 2, 4]


def test_walls_are_avoided():
    costs = torch.ones(3, 3)
    costs[:2, 1] = math.inf
    assert shortest_path(costs, Grid(4)).tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_dtypes_layouts_and_batch_axes(dtype):
    costs = torch.randint(1, 100, (5, 2, 7, 3)).to(dtype).permute(1, 3, 0, 2)
    paths = shortest_path(costs)
    assert paths.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.equal(paths[1, 2].double(), shortest_path(costs[1, 2].double().contiguous()))
    assert shortest_path(costs[:0]).shape == (0, 3, 5, 7)


def test_threads_agree():
    costs, threads = torch.rand(37, 9, 9), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        together = shortest_path(costs)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together, torch.stack([shortest_path(c) for c in costs]))


def test_transforms():
    costs = torch.rand(3, 4, 5, requires_grad=True)
    expected = shortest_path(costs)
    assert not expected.requires_grad
    assert torch.equal(torch.vmap(shortest_path, in_dims=1)(costs.transpose(0, 1)), expected)
    assert torch.equal(torch.compile(shortest_path, backend="aot_eager", fullgraph=True)(costs), expected)
    assert shortest_path(costs.to("meta")).is_meta

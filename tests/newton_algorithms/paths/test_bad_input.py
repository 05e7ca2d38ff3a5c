import math

import networkx as nx
import pytest
import scipy.sparse
import torch

from newton_algorithms import Graph, Grid, shortest_path, soft_shortest_path

TRIANGLE = Graph([("a", "b"), ("b", "c"), ("a", "c")], "a", "c")


@pytest.fixture(params=["exact", "relaxed", "relaxed with steps"])
def solver(request):
    if request.param == "relaxed with steps":
        return lambda *args: soft_shortest_path(*args, steps=9)
    return shortest_path if request.param == "exact" else soft_shortest_path


@pytest.mark.parametrize(("value", "cause"), [(-1, "negative"), (-math.inf, "negative"), (math.nan, "NaN")])
def test_bad_cost_is_located(solver, value, cause):
    costs = torch.ones(3, 4, 4)
    costs[2, 0, 3] = value
    with pytest.raises(ValueError, match=rf"costs\[2, 0, 3\] is {cause}"):
        solver(costs)


@pytest.mark.parametrize("wall", [(2,), (0, 0), (3, 3)])
def test_walled_off_target(solver, wall):
    costs = torch.ones(3, 4, 4)
    costs[1][wall] = math.inf
    with pytest.raises(ValueError, match=r"unreachable in costs\[1\]"):
        solver(costs)


@pytest.mark.parametrize(
    ("costs", "graph", "error", "message"),
    [
        (torch.ones(4), None, ValueError, "height, width"),
        (torch.ones(4, 0), None, ValueError, "at least one cell"),
        (torch.ones(2, 2), Grid(target=(2, 0)), ValueError, "outside the 2×2 grid"),
        (torch.ones(2, 4), TRIANGLE, ValueError, r"\(..., 3\), one per edge"),
        (torch.tensor([math.inf, 1, math.inf]), TRIANGLE, ValueError, "unreachable"),
        (torch.ones(2), nx.path_graph(3), TypeError, "Graph.from_networkx"),
        ([[1.0]], None, TypeError, "torch.Tensor"),
    ],
)
def test_bad_problem(solver, costs, graph, error, message):
    with pytest.raises(error, match=message):
        solver(costs, graph)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grid(6), "neighbours"),
        (lambda: Grid(source=3), "pair"),
        (lambda: TRIANGLE.between("a", "z"), "unknown node 'z'"),
        (lambda: TRIANGLE.between({"a"}, "c"), "unknown node"),
        (lambda: Graph([(0, 1)], 1, 0, directed=True), "unreachable"),
        (lambda: Graph([(0, 1)], 0, 1, costs=[1, 2]), "one per edge"),
        (lambda: Graph.from_scipy(scipy.sparse.eye_array(2, 3), 0, 1), "square"),
        (lambda: Graph([(0, 1), (1, 2)], 0, 2).mask([0, 2]), "no edge leads from 0 to 2"),
        (lambda: TRIANGLE.route(torch.ones(3)), "not one path"),
        (lambda: TRIANGLE.route(torch.tensor([1.0, 0, 0])), "not one path"),
        (lambda: soft_shortest_path(torch.ones(9, 9), steps=7), "at least 8 moves"),
        (lambda: soft_shortest_path(torch.ones(2, 2), steps=0), "steps"),
        (lambda: soft_shortest_path(torch.ones(2, 2), steps=10**9), "limit"),
        (lambda: soft_shortest_path(torch.ones(2, 2), temperature=0), "temperature"),
        (lambda: soft_shortest_path(torch.ones(2, 2), loop="until"), "loop"),
    ],
)
def test_bad_option(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_path_from_a_node_to_itself(solver):
    assert solver(torch.ones(1, 1)).tolist() == [[1]]
    assert solver(torch.ones(3), TRIANGLE.between("b", "b")).tolist() == [0, 0, 0]
    assert solver(torch.ones(2, 0), Graph([], 0, 0, nodes=[0])).shape == (2, 0)


def test_routes_and_masks_are_inverses():
    backwards = TRIANGLE.between("c", "a")
    assert backwards.route(backwards.mask("cba")) == ["c", "b", "a"]
    assert TRIANGLE.source == "a"

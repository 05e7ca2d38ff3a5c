"""Route flow and its loss, against an enumeration of routes."""

import math
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from newton_algorithms import Graph, Grid, RouteLoss, shortest_path, soft_shortest_path
from newton_algorithms.paths._costs import prepare
from newton_algorithms.paths._numba import KERNELS
from newton_algorithms.paths._route_flow import definition
from newton_algorithms.paths._trips import plan_trips
from newton_losses import NewtonLoss

seeds = st.integers(0, 2**31)

PETERSEN = Graph.from_networkx(nx.petersen_graph())
ACYCLIC = Graph([(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (2, 3), (4, 2), (3, 5)], directed=True)
# Each with the shape of its costs: a row for each problem, one for all, and one for each pair of problems.
PROBLEMS = [
    (Grid(), (2, 3, 3)),
    (Grid(4, [(0, 0), (0, 0), (2, 1)], [(2, 2), (1, 2), (2, 1)]), (3, 3)),
    (PETERSEN.between([0, 0, 3], [7, 8, 6]), (15,)),
    (ACYCLIC.between([0, 1], 5), (2, 1, 8)),
]


def random_costs(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.2).requires_grad_()


def random_graph(rng, kind, nodes=7, edges=16):
    pairs = rng.integers(nodes, size=(edges, 2))
    if kind == "acyclic":
        pairs = rng.permutation(nodes)[np.sort(pairs, 1)]
    g = nx.MultiGraph() if kind == "undirected" else nx.MultiDiGraph()
    g.add_edges_from((u, v, slot) for slot, (u, v) in enumerate(pairs.tolist()))
    trips = [(u, v) for u in g for v in nx.descendants(g, u)]
    return (
        g,
        Graph(pairs, directed=kind != "undirected"),
        [trips[i] for i in rng.integers(len(trips), size=5)],
    )


def enumerated(routes, costs, temperature):
    """V and the flow, from a row for each route."""
    logits = -(routes @ costs) / temperature
    return -temperature * logits.logsumexp(0), logits.softmax(0) @ routes


@given(seeds, st.sampled_from(["undirected", "directed", "acyclic"]), st.sampled_from([0.03, 0.5, 10.0]))
def test_flows_and_losses_equal_an_enumeration(seed, kind, temperature):
    rng = np.random.default_rng(seed)
    g, graph, ends = random_graph(rng, kind)
    costs = torch.from_numpy(rng.normal(size=16) if kind == "acyclic" else rng.random(16))
    trips = graph.between(*map(list, zip(*ends, strict=True)))
    labels = shortest_path(torch.rand(5, 16), trips).double()
    flows = soft_shortest_path(costs, trips, temperature=temperature)
    losses = RouteLoss(temperature, reduction="none")(costs, labels, trips)
    exact = shortest_path(costs, trips)
    for index, (source, target) in enumerate(ends):
        routes = list(nx.all_simple_edge_paths(g, source, target))
        if not graph.is_acyclic:
            far = nx.shortest_path_length(
                g, source, weight=lambda u, v, keys: min(costs[k].item() for k in keys)
            )
            routes = [route for route in routes if all(far[u] < far[v] for u, v, _ in route)]
        rows = torch.tensor(
            [[k in {key for *_, key in route} for k in range(16)] for route in routes]
        ).double()
        value, flow = enumerated(rows, costs, temperature)
        assert_close(flows[index], flow, atol=1e-12, rtol=0)
        assert_close(losses[index], labels[index] @ costs - value, atol=1e-12, rtol=0)
        assert_close(exact[index] @ costs, (rows @ costs).min())


@pytest.mark.parametrize("neighbours", [4, 8])
def test_a_grid_equals_an_enumeration(neighbours):
    costs, cells = random_costs(3, 3).detach(), [(r, c) for r in range(3) for c in range(3)]
    reach = 1 if neighbours == 4 else 1.5
    g = nx.DiGraph((u, v) for u in cells for v in cells if 0 < math.dist(u, v) <= reach)
    far = nx.shortest_path_length(g, (0, 1), weight=lambda u, v, _: costs[v].item())
    g.remove_edges_from([(u, v) for u, v in g.edges if far[u] > far[v]])
    grid = Grid(neighbours, (0, 1), (2, 2))
    rows = grid.masks(nx.all_simple_paths(g, (0, 1), (2, 2)), (3, 3)).double()
    value, flow = enumerated(rows.flatten(1), costs.flatten(), 0.5)
    assert_close(soft_shortest_path(costs, grid, temperature=0.5).flatten(), flow)
    assert_close(RouteLoss(0.5)(costs, rows[0], grid), (rows[0] * costs).sum() - value)


@given(seeds, st.sampled_from([1e-9, 0.1, 1e9]))
def test_flow_is_conserved_with_free_arcs_cycles_and_walls(seed, temperature):
    rng = np.random.default_rng(seed)
    ring = np.stack([np.arange(40), np.roll(np.arange(40), 1)], 1)
    pairs = np.concatenate([ring, rng.integers(40, size=(120, 2))])
    costs = rng.integers(0, 3, 160) * rng.choice([1, rng.random()], 160)
    costs[-10:] = math.inf
    sources, targets = rng.integers(40, size=(2, 6))
    trips = Graph(pairs, directed=True).between(sources, targets)
    flows = soft_shortest_path(torch.from_numpy(costs), trips, temperature=temperature).numpy()
    nodes = np.eye(40)
    assert (
        np.abs(flows @ (nodes[pairs[:, 1]] - nodes[pairs[:, 0]]) - nodes[targets] + nodes[sources]).max()
        < 1e-14
    )
    assert flows.min() >= 0
    assert not flows[:, -10:].any()


@pytest.mark.parametrize("directed", [False, True])
def test_known_answers(directed):
    def flow(edges, costs, **options):
        return soft_shortest_path(torch.tensor(costs), Graph(edges, "s", "t", directed=directed), **options)

    assert flow(["sa", "at", "az"], [1.0, 1, 0], temperature=1e-4).tolist() == [1, 1, 0]
    for temperature in (1e-4, 0.1, 10.0):
        found = flow(["sa", "ab", "am", "mb", "bt"], [1.0, 2, 1, 1, 1], temperature=temperature)
        assert found.tolist() == [1, 0.5, 0.5, 0.5, 1]

    costs = torch.tensor([59.999] + [1] * 60, dtype=torch.float64, requires_grad=True)
    graph = Graph([(0, 60), *nx.path_graph(61).edges], 0, 60, directed=directed)
    share, expected = soft_shortest_path(costs, graph)[0], 1 / (1 + math.exp(-0.01))
    assert share.item() == pytest.approx(expected)
    assert torch.autograd.grad(share, costs)[0][0].item() == pytest.approx(-10 * expected * (1 - expected))


def test_more_routes_than_a_float_can_count():
    chain = Graph([(node, node + 1) for node in range(2000) for _ in range(2)], 0, 2000)
    costs = torch.ones(4000, dtype=torch.float64)
    assert_close(soft_shortest_path(costs, chain), costs / 2)
    assert RouteLoss(0.1)(costs, shortest_path(costs, chain), chain).item() == pytest.approx(
        200 * math.log(2)
    )


@pytest.mark.parametrize(("graph", "shape"), [(None, (50, 12, 12)), *PROBLEMS[1:]])
def test_tends_to_the_exact_path_at_any_scale(graph, shape):
    costs = random_costs(*shape)
    assert_close(soft_shortest_path(costs, graph, temperature=1e-9), shortest_path(costs, graph))
    for scale in (1e-10, 1e15):
        scaled = soft_shortest_path(costs * scale, graph, temperature=0.1 * scale)
        assert_close(scaled, soft_shortest_path(costs, graph))


@pytest.mark.parametrize(("graph", "shape"), PROBLEMS)
def test_derivatives_match_finite_differences(graph, shape):
    costs = random_costs(*shape)
    labels = shortest_path(random_costs(*shape), graph, sparse=True)
    for function in (
        partial(soft_shortest_path, graph=graph, temperature=0.4),
        lambda c: RouteLoss(0.4, reduction="none")(c, labels, graph),
        lambda c: RouteLoss(0.4)(c - 0.5, labels.to_dense(), graph),  # some are negative
    ):
        options = {"check_batched_grad": True, "fast_mode": True}
        assert torch.autograd.gradcheck(function, costs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, costs, check_fwd_over_rev=True, **options)


@given(seeds, st.sampled_from(PROBLEMS), st.integers(0, 2), st.sampled_from([0.05, 3.0]))
def test_kernel_equals_definition(seed, problem, count, temperature):
    torch.manual_seed(seed)
    graph, shape = problem
    costs, _, operands = prepare(random_costs(*shape).detach(), graph)
    costs.flatten(-graph.dims)[..., 1] = math.inf
    trips = plan_trips(costs, *operands)
    rows, weights = torch.from_numpy(trips.costs), torch.randn(len(trips.table)).double()
    directions = torch.randn(*rows.shape, count).double()
    expected = definition.derivatives(
        trips, KERNELS["node_ranks"](trips), temperature, rows, weights, directions
    )
    assert_close(
        KERNELS["route_flow"](trips, temperature, weights, directions), expected, atol=1e-10, rtol=1e-10
    )


def test_the_third_derivative_and_hooks_on_saved_tensors():
    def gradient(costs):
        loss = soft_shortest_path(costs, temperature=0.5).square().sum()
        return torch.autograd.grad(loss, costs, create_graph=True)[0]

    with torch.autograd.graph.save_on_cpu():
        assert torch.autograd.gradgradcheck(gradient, random_costs(2, 3), fast_mode=True)


@pytest.mark.parametrize(("graph", "shape"), PROBLEMS[:3])
def test_transforms(graph, shape):
    labels = shortest_path(random_costs(*shape), graph)

    def loss(costs):
        return soft_shortest_path(costs, graph).square().sum() + RouteLoss()(costs, labels, graph)

    batch = random_costs(2, *shape)
    expected = torch.autograd.grad(loss(batch[0]) + loss(batch[1]), batch)[0]
    assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    leaf = batch[0].detach().requires_grad_()
    assert_close(torch.autograd.grad(compiled(leaf), leaf)[0], expected[0])
    assert_close(torch.func.hessian(loss)(batch[0]), torch.autograd.functional.hessian(loss, batch[0]))


@pytest.mark.parametrize(("graph", "shape"), PROBLEMS)
def test_devices_dtypes_and_empty_batches(graph, shape):
    costs = random_costs(*shape).half()
    flows, labels = soft_shortest_path(costs, graph), shortest_path(costs, graph)
    assert torch.equal(flows, soft_shortest_path(costs.float(), graph).half())
    assert RouteLoss()(costs, labels.bool(), graph).dtype == torch.float16
    on_meta = costs.to("meta")
    total = soft_shortest_path(on_meta, graph).sum() + RouteLoss()(on_meta, labels.to("meta"), graph)
    assert torch.autograd.grad(total, on_meta)[0].is_meta
    none = costs.expand(0, *labels.shape)
    assert soft_shortest_path(none, graph).shape == none.shape
    assert RouteLoss(reduction="sum")(none, none.detach(), graph) == 0


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("graph", "shape"), PROBLEMS)
def test_the_wrapper_gets_autograds_direction(graph, shape, reduction):
    costs, labels = random_costs(*shape) - 0.4, shortest_path(random_costs(*shape), graph)
    loss = RouteLoss(0.5, dims=graph.dims, reduction=reduction)
    options = {"reduction": reduction, "batch_dims": len(shape) - graph.dims}
    fused, traced = (NewtonLoss(f, "hessian", 0.3, **options) for f in (loss, lambda *args: loss(*args)))
    assert loss.derivatives(costs.detach(), labels, graph) is not None
    values = fused(costs, labels, graph), traced(costs, labels, graph)
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, costs)[0] for value in values))


def test_hessians_skip_rows_with_no_weight(monkeypatch):
    costs, labels = random_costs(5, 3, 3).detach(), shortest_path(torch.rand(5, 3, 3))
    hessians = RouteLoss(0.5).derivatives(costs, labels)[2]
    expected = 2 * torch.autograd.functional.hessian(lambda c: RouteLoss(0.5)(c, labels[3]), costs[3]).view(
        9, 9
    )
    searched, kernel = [], KERNELS["route_flow"]
    monkeypatch.setitem(
        KERNELS, "route_flow", lambda t, *rest: searched.append(len(t.costs)) or kernel(t, *rest)
    )
    assert_close(hessians(torch.tensor([0, 0, 0, 2.0, 0]).double()), expected)
    assert not hessians(torch.zeros(5).double()).any()
    assert searched == [1]


def test_threads_agree_on_shared_costs():
    graph = Graph.from_networkx(nx.connected_watts_strogatz_graph(300, 4, 0.1, seed=0))
    trips, costs = graph.between(torch.randint(5, (41,)), torch.randint(300, (41,))), random_costs(600)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            labels = shortest_path(graph.costs, trips, sparse=True)
            results.append(torch.autograd.grad(RouteLoss()(costs, labels, trips), costs))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results)


def test_a_label_that_is_no_route_is_refused():
    graph, costs = PETERSEN.between([0, 1], [7, 8]), random_costs(15)
    labels = shortest_path(costs, graph)
    labels[1] = 0
    with pytest.raises(ValueError, match=r"routes\[1\] costs less than the shortest path"):
        RouteLoss()(costs, labels, graph)
    with pytest.raises(ValueError, match=r"routes must have shape \(2, 15\)"):
        RouteLoss()(costs, labels[0], graph)
    with pytest.raises(ValueError, match="dims=1"):
        NewtonLoss(RouteLoss(dims=2))(costs.expand(2, -1), labels, graph)

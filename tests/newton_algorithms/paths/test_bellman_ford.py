import math
from functools import partial

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import newton_algorithms
from newton_algorithms import Graph, Grid, shortest_path
from newton_algorithms.paths._bellman_ford import definition, dispatch
from newton_algorithms.paths._numba import KERNELS

soft_shortest_path = partial(newton_algorithms.soft_shortest_path, loop="for")

LOOPS = ["for", "while"]
DIRECTED = Graph(
    [(0, 1), (0, 2), (1, 2), (2, 1), (1, 3), (2, 3), (2, 3), (3, 0), (4, 3), (1, 1)], 0, 3, directed=True
)
UNDIRECTED = Graph.from_networkx(nx.petersen_graph(), 0, 7)
PROBLEMS = [(None, (3, 4)), (Grid(4, (1, 2), (0, 0)), (3, 3)), (DIRECTED, (10,)), (UNDIRECTED, (15,))]


def random_costs(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.2).requires_grad_()


def winding_maze(side):
    costs = torch.ones(side, side)
    costs[1::2] = math.inf
    costs[1::4, -1] = costs[3::4, 0] = 1
    return costs


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for", [[0.7898, 0.1041, 0.0086], [0.0144, 0.8987, 0.0869], [0.0090, 0.0846, 1]]),
        ("while", [[0.2946, 0.0358, 0.0029], [0.0048, 0.4739, 0.0411], [0.0031, 0.0404, 0.7311]]),
    ],
)
def test_known_values(loop, expected):
    costs = torch.tensor([[1.0, 2, 3], [4, 1, 2], [3, 2, 1]])
    path = soft_shortest_path(costs, temperature=1, steps=6, loop=loop)
    assert_close(path, torch.tensor(expected), atol=6e-5, rtol=0)


def test_two_parallel_edges_share_by_softmax():
    costs = torch.tensor([1.0, 1.5])
    path = soft_shortest_path(costs, Graph([(0, 1), (0, 1)], 0, 1), temperature=0.5)
    assert_close(path, (-costs / 0.5).softmax(0))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("graph", "shape"), [(None, (12, 12)), (Grid(4), (5, 9)), *PROBLEMS[2:]])
def test_tends_to_the_exact_path(graph, shape, loop):
    costs = random_costs(100, *shape)
    errors = [
        (soft_shortest_path(costs, graph, temperature=t, loop=loop) - shortest_path(costs, graph)).abs()
        for t in (1e-1, 1e-2, 1e-3, 1e-9)
    ]
    assert errors[0].mean() > errors[1].mean() > errors[2].mean()
    assert errors[3].max() < 1e-9


@pytest.mark.parametrize(("side", "loop"), [(13, "for"), (13, "while"), (49, "while")])
def test_default_steps_finish_a_winding_maze(side, loop):
    maze = winding_maze(side).requires_grad_()
    path = soft_shortest_path(maze, Grid(4), temperature=0.01, loop=loop)
    assert path.sum() > side * side / 2
    assert_close(path, shortest_path(maze, Grid(4)))
    assert torch.autograd.grad(path.square().sum(), maze)[0].isfinite().all()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_problem_ignores_the_rest_of_its_batch(loop):
    costs = torch.rand(11, 13, 13) * 0.3
    costs[4] = winding_maze(13)
    costs.requires_grad_()
    together = soft_shortest_path(costs, loop=loop)
    alone = torch.stack([soft_shortest_path(c, loop=loop) for c in costs])
    assert_close(together, alone)
    assert_close(*(torch.autograd.grad(path.square().sum(), costs) for path in (together, alone)))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("graph", "shape"), PROBLEMS)
def test_derivatives_match_finite_differences(graph, shape, loop):
    path = partial(soft_shortest_path, graph=graph, temperature=0.4, steps=6, loop=loop)
    costs = random_costs(2, *shape)
    assert torch.autograd.gradcheck(path, costs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(path, costs, check_fwd_over_rev=True, check_batched_grad=True)


@given(
    st.integers(0, 2**31),
    st.sampled_from(PROBLEMS),
    st.booleans(),
    st.sampled_from([0.05, 0.3, 3]),
    st.booleans(),
)
def test_kernel_equals_definition(seed, problem, is_while, temperature, single):
    torch.manual_seed(seed)
    graph, shape = problem
    costs, cotangent, tangent = random_costs(9, *shape).detach(), *torch.randn(2, 9, *shape).double()
    costs.view(9, -1)[::2, 1] = math.inf
    groups = dispatch.plan(costs, *(graph or Grid())._operands(costs), 1 / temperature, 7, is_while)
    expected = dispatch.evaluate(definition.derivatives, groups, costs, cotangent, None)
    expected += dispatch.evaluate(definition.derivatives, groups, costs, cotangent, tangent)
    inputs = [x.float() if single else x for x in (costs, cotangent, tangent)]
    fused = dispatch.evaluate(KERNELS["bellman_ford"], groups, *inputs[:2], None)
    fused += dispatch.evaluate(KERNELS["bellman_ford"], groups, *inputs)
    for ours, theirs in zip(fused, expected, strict=True):
        tolerance = (1e-4 if single else 1e-11) * (1 + theirs.abs().max().item())
        assert_close(ours.double(), theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("scale", [1e-10, 1e15])
def test_scaling_costs_and_temperature_alike_changes_nothing(scale):
    costs = torch.rand(3, 5, 5) + 0.1
    assert_close(soft_shortest_path(costs * scale, temperature=0.1 * scale), soft_shortest_path(costs))


def test_every_way_to_a_hessian_agrees():
    def loss(costs):
        return soft_shortest_path(costs, UNDIRECTED, temperature=0.4).square().sum()

    costs, direction = random_costs(15), torch.randn(15, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(loss, costs)
    assert_close(torch.func.hessian(loss)(costs), hessian)
    assert_close(torch.func.jacrev(torch.func.jacfwd(loss))(costs), hessian)
    assert_close(torch.autograd.functional.hvp(loss, costs, direction)[1], hessian @ direction)


def test_third_derivative():
    def gradient(costs):
        loss = soft_shortest_path(costs, temperature=0.5, steps=4).square().sum()
        return torch.autograd.grad(loss, costs, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(gradient, random_costs(2, 3), fast_mode=True)


@pytest.mark.parametrize(("graph", "shape"), [PROBLEMS[0], PROBLEMS[3]])
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by torch's own compiler
def test_compiles_whole_and_maps(graph, shape):
    def loss(costs):
        return soft_shortest_path(costs, graph, loop="while").square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (3, 5):
        costs = random_costs(batch, *shape)
        expected = torch.autograd.grad(loss(costs), costs)[0]
        assert_close(torch.autograd.grad(compiled(costs), costs)[0], expected)
    assert_close(torch.vmap(torch.func.grad(loss))(costs), expected)


def test_the_route_of_other_devices(monkeypatch):
    costs = random_costs(2, 3, 3)
    expected = soft_shortest_path(costs, steps=4)
    monkeypatch.setitem(KERNELS, "bellman_ford", definition.derivatives)
    assert_close(soft_shortest_path(costs, steps=4), expected)
    assert torch.autograd.gradgradcheck(partial(soft_shortest_path, steps=4), costs, fast_mode=True)


@pytest.mark.parametrize("solver", [shortest_path, soft_shortest_path])
def test_a_graph_on_the_host_serves_costs_on_a_gpu(solver):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert solver(torch.empty(2, 15, device="cuda"), UNDIRECTED).is_cuda


def test_stays_on_the_input_device():
    costs = torch.empty(2, 3, 3, device="meta", requires_grad=True)
    assert torch.autograd.grad(soft_shortest_path(costs).sum(), costs)[0].is_meta
    ((problem, _),) = dispatch.plan(torch.ones(3, 3), *Grid()._operands(costs), 1.0, 3, False).groups
    assert all(x.is_meta for x in definition.derivatives(problem, *[costs.flatten(1)] * 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_computes_in_float32(dtype):
    costs = torch.rand(4, 5, 2).to(dtype).permute(2, 0, 1)
    with torch.autocast("cpu"):
        path = soft_shortest_path(costs)
    assert torch.equal(path, soft_shortest_path(costs.float().contiguous()).to(dtype))
    assert soft_shortest_path(costs[:0]).shape == (0, 4, 5)


def test_threads_agree():
    costs, threads, gradients = random_costs(37, 6, 6), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            gradients += torch.autograd.grad(soft_shortest_path(costs).square().sum(), costs)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*gradients)


def test_the_route_of_other_devices_runs_under_hooks_on_saved_tensors(monkeypatch):
    def derivatives(costs):
        found = [soft_shortest_path(costs, steps=3)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].square().sum(), costs, create_graph=True)
        return found

    costs = random_costs(2, 2)
    expected = derivatives(costs)
    monkeypatch.delitem(KERNELS, "bellman_ford")
    with torch.autograd.graph.save_on_cpu():
        assert_close(derivatives(costs), expected)
    gradient = torch.vmap(torch.func.grad(lambda c: soft_shortest_path(c, steps=3).square().sum()))
    assert_close(gradient(costs[None])[0], expected[1])

"""The losses that learn through a solver, beside the same methods on scipy and in PyEPO."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from newton_algorithms import (
    FenchelYoungLoss,
    Grid,
    RouteLoss,
    SPOPlusLoss,
    numpy_solver,
    regret,
    shortest_path,
)

from ... import NewtonLoss
from ..paths.models import SmallCosts
from ..paths.path_task import PathTask
from ..paths.pyepo_grid import features_and_costs, fit_linear, one_way_grid
from ..paths.roads import BATCH, random_ends, road_network
from .path_peers import (
    PEER_LOSSES,
    ScipyPaths,
    UnfusedRoutes,
    plain_assignment_loss,
    plain_regret,
    plain_spo_plus,
    scipy_assignments,
    scipy_distances,
)
from .path_steps import (
    DISTINCT_BATCHES,
    Sides,
    deferred,
    describe,
    each,
    labelled,
    newton_case,
    newton_step,
    random_costs,
    step,
)
from .timing import Case, Operation

Shape = tuple[int, ...]

_ON_SCIPY = "plain step on scipy"


def headline() -> Iterator[Case]:
    def newton_and_plain() -> Sides:
        loss, problem = FenchelYoungLoss(shortest_path, sigma=0.1, samples=10), labelled((70, 12, 12))
        return step(NewtonLoss(loss, "hessian"), *problem), step(loss, *problem)

    yield deferred("Fenchel-Young, hessian, 70×12×12", "our plain step", newton_and_plain)
    yield from _road_cases(1000, 10_000)
    for name, with_model in (("terrain", False), ("terrain, with its model", True)):
        yield deferred(f"RouteLoss step, {name}", "our Fenchel-Young", _terrain, with_model)
    if find_spec("pyepo") is not None:
        for side in (5, 20):
            for method in ("SPO+", "Fenchel-Young"):
                name = f"{method} training, PyEPO's {side}×{side} grid"
                yield deferred(name, "PyEPO, compiled solver", _pyepo, method, side)


def sweep() -> Iterator[Case]:
    for shape in ((1, 8, 8), (100, 15, 15), (1, 29, 29), (20, 48, 48), (1, 96, 96)):
        for method, (_, _, curvatures) in PEER_LOSSES.items():
            for curvature in curvatures:
                name = f"{method}, {curvature}, {describe(shape)}"
                yield newton_case(name, _ON_SCIPY, _estimator, curvature, method, shape)
    yield deferred("Fenchel-Young, hessian, with a model, 100×15×15", _ON_SCIPY, _with_a_model)
    for shape in ((1, 7, 11), (40, 14, 14), (4, 45, 45)):
        for curvature in ("none", "hessian"):
            name = f"RouteLoss, {curvature}, {describe(shape)}"
            yield newton_case(name, "plain step, unfused torch", _route_loss, curvature, shape)
    for shape in ((1, 9, 9), (6, 13, 13), (64, 23, 23)):
        yield deferred(f"SPOPlusLoss step, {describe(shape)}", _ON_SCIPY, _spo_plus, shape)
        yield deferred(f"regret, {describe(shape)}", "its formula on scipy", _regret, shape)
    for shape in ((1, 6, 6), (200, 7, 7), (30, 60, 60)):
        yield deferred(f"numpy_solver, assignment, {describe(shape)}", "scipy loop", _assignment, shape)
    for shape in ((1, 6, 6), (50, 11, 11)):
        name = f"numpy_solver, Fenchel-Young step, {describe(shape)}"
        yield deferred(name, _ON_SCIPY, _assignment_step, shape)
    yield from _road_cases(10_000, 100_000)


def _estimator(curvature: str, method: str, shape: Shape) -> Sides:
    """Our step, Newton or not, beside the plain step of the same method around scipy."""
    (costs, labels), (build, peer_loss, _) = labelled(shape), PEER_LOSSES[method]
    peer = partial(peer_loss, ScipyPaths(Grid(), costs[0]))
    return newton_step(build, curvature, costs, labels), step(peer, costs, labels)


def _with_a_model() -> Sides:
    model, (costs, labels) = SmallCosts(), labelled((100, 15, 15))
    tiles = torch.randint(256, (100, 15, 15, 8, 8, 3), dtype=torch.uint8)
    build, peer_loss, _ = PEER_LOSSES["Fenchel-Young"]
    loss, scipy_paths = NewtonLoss(build(), "hessian"), ScipyPaths(Grid(), costs[0])
    return (
        lambda: loss(model(tiles), labels).backward(),
        lambda: peer_loss(scipy_paths, model(tiles), labels).backward(),
    )


def _route_loss(curvature: str, shape: Shape) -> Sides:
    costs, labels = labelled(shape)
    peer = step(UnfusedRoutes(Grid(), costs[0]).loss, costs, labels)
    return newton_step(partial(RouteLoss, dims=2), curvature, costs, labels), peer


def _spo_plus(shape: Shape) -> Sides:
    costs, true = random_costs(*shape), random_costs(*shape)[0]
    peer = partial(plain_spo_plus, ScipyPaths(Grid(), true))
    return step(SPOPlusLoss(shortest_path), costs, true), step(peer, costs, true)


def _regret(shape: Shape) -> Sides:
    costs, true = random_costs(*shape), random_costs(*shape)[0]
    ours, peer = partial(regret, shortest_path), partial(plain_regret, ScipyPaths(Grid(), true))
    return each(lambda x: ours(x, true), costs), each(lambda x: peer(x, true), costs)


def _assignment(shape: Shape) -> Sides:
    costs = random_costs(*shape)
    return each(numpy_solver(linear_sum_assignment, dims=2), costs), each(scipy_assignments, costs)


def _assignment_step(shape: Shape) -> Sides:
    costs, solver = random_costs(*shape), numpy_solver(linear_sum_assignment, dims=2)
    labels, loss = solver(costs[0]), FenchelYoungLoss(solver, sigma=0.1)
    return step(loss, costs, labels), step(plain_assignment_loss, costs, labels)


def _road_cases(*sizes: int) -> Iterator[Case]:
    steps = cache(_road_steps)

    def build(nodes: int, peer_nodes: int, peer: str) -> Sides:
        return steps(nodes)["route"], steps(peer_nodes)[peer]

    for nodes in sizes:
        name = f"RouteLoss step, {BATCH} trips on {nodes:,} nodes"
        yield deferred(name, "scipy's Dijkstra alone", build, nodes, nodes, "scipy")
        if nodes <= 1000:
            yield deferred(name, "our Fenchel-Young", build, nodes, nodes, "sampled")
        if nodes // 10 in sizes:
            yield deferred(name, "the same on a tenth of the arcs", build, nodes, nodes // 10, "route")


def _road_steps(nodes: int) -> dict[str, Operation]:
    roads = road_network(nodes)
    ends = [random_ends(roads, BATCH, seed) for seed in range(DISTINCT_BATCHES)]
    costs, trips = roads.graph.costs.float(), [roads.graph.between(*pairs) for pairs in ends]
    batches = [(shortest_path(roads.times, graph, sparse=True).to(costs.device), graph) for graph in trips]

    def trip_step(loss: Callable[..., Tensor]) -> Operation:
        return each(lambda batch: loss(costs.detach().requires_grad_(), *batch).backward(), batches)

    return {
        "route": trip_step(RouteLoss()),
        "sampled": trip_step(FenchelYoungLoss(shortest_path, sigma=0.1)),
        "scipy": each(scipy_distances(roads.graph), [origins for origins, _ in ends]),
    }


def _terrain(with_model: bool) -> Sides:
    """The two losses take about as many steps to the same score."""
    device = torch.empty(0).device
    with torch.device("cpu"):  # where the task's generators are
        task, generator = PathTask(), torch.Generator().manual_seed(0)
        samples = [task.sample(generator) for _ in range(DISTINCT_BATCHES)]
    model, batches = task.build_model(), [[x.to(device) for x in sample] for sample in samples]
    priced = [(model(tiles).detach(), labels) for tiles, labels in batches]

    def steps(loss: Callable[..., Tensor]) -> Operation:
        if with_model:
            return each(lambda batch: loss(model(batch[0]), batch[1]).backward(), batches)
        return each(lambda batch: loss(batch[0].detach().requires_grad_(), batch[1]).backward(), priced)

    return steps(RouteLoss(0.02)), steps(FenchelYoungLoss(shortest_path, sigma=0.1))


def _pyepo(method: str, side: int) -> Sides:
    """Both sides get the true solutions beforehand, and the same model, optimiser and batches."""
    from pyepo.func import SPOPlus, perturbedFenchelYoung

    from ..paths.pyepo_peer import CompiledGridModel

    grid, device = one_way_grid(side), torch.empty(0).device
    count, epochs = (1000, 4) if side == 5 else (256, 1)
    solver, model = partial(shortest_path, graph=grid), CompiledGridModel(grid)
    with torch.device("cpu"):
        features, costs = (x.to(device) for x in features_and_costs(count, len(grid.edges), seed=0))
    paths, fit = solver(costs), partial(fit_linear, features=features, seed=0, epochs=epochs)
    if method == "Fenchel-Young":
        fit = partial(fit, labels=[paths])
        return partial(fit, FenchelYoungLoss(solver)), partial(fit, perturbedFenchelYoung(model))
    loss, stored = SPOPlusLoss(solver), (costs, paths, (costs * paths).sum(1, keepdim=True))
    return (
        partial(
            fit, lambda predicted, true, best: loss(predicted, true, true_solution=best), labels=stored[:2]
        ),
        partial(fit, SPOPlus(model), labels=stored),
    )

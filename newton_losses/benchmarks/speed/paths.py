"""Shortest paths beside scipy, PyEPO and the unfused torch definition."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from newton_algorithms import (
    FenchelYoungLoss,
    Graph,
    Grid,
    RouteLoss,
    SPOPlusLoss,
    shortest_path,
    soft_shortest_path,
)

from ... import NewtonLoss
from ..paths.models import SmallCosts
from ..paths.path_task import PathTask
from ..paths.pyepo_grid import features_and_costs, fit_linear, one_way_grid
from ..paths.roads import BATCH, random_ends, road_network
from .path_peers import PEER_LOSSES, ScipyPaths, scipy_distances, unfused_soft_path
from .timing import RUN, Case, Operation, from_the_start

_DISTINCT_BATCHES = 8  # a branch predictor learns a single small batch by heart


def cases(wide: bool) -> Iterator[Case]:
    if wide:
        yield from _exact_sweep()
        yield from _relaxed_sweep()
        yield from _loss_sweep()
        yield from _road_cases(10_000, 100_000)
        return
    yield _exact("70×12×12", _costs(70, 12, 12))
    yield _exact("70×12×12", _costs(70, 12, 12), one_call=True)
    yield _exact("70×30×30", _costs(70, 30, 30))
    graph = _sparse_graph(1000)
    yield _exact("70 × graph of 1,000 nodes", _costs(70, len(graph.edges)), graph)

    costs, labels = _problem(70, 12, 12)
    loss = FenchelYoungLoss(shortest_path, sigma=0.1, samples=10)
    newton = _step(NewtonLoss(loss, "hessian"), costs, labels)
    yield Case("Fenchel-Young, hessian, 70×12×12", newton, "our plain step", _step(loss, costs, labels))
    yield from _road_cases(1000, 10_000)
    yield from _terrain_cases()
    if find_spec("pyepo") is not None:
        yield from _pyepo_cases()


def _costs(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return 0.8 + 8.4 * torch.rand(_DISTINCT_BATCHES, *shape, dtype=dtype)


def _problem(*shape: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    costs = _costs(*shape, dtype=dtype)
    return costs, shortest_path(costs[0])


def _with_walls(costs: Tensor) -> Tensor:
    walls = torch.rand(costs.shape) < 0.2
    walls[..., 0, :] = walls[..., -1] = False  # one way stays open
    return costs.masked_fill(walls, torch.inf)


def _sparse_graph(nodes: int) -> Graph:
    """Three edges per node, crossed to the node that is most moves away."""
    g = nx.connected_watts_strogatz_graph(nodes, 6, 0.1, seed=0)
    return Graph.from_networkx(g, 0, list(nx.single_source_shortest_path_length(g, 0))[-1])


def _each(function: Callable[[Any], object], batches: Iterable[Any]) -> Operation:
    inputs = cycle(batches)
    return lambda: function(next(inputs))


def _step(loss: Callable[..., Tensor], batches: Tensor, labels: Tensor) -> Operation:
    return _each(lambda costs: loss(costs.detach().requires_grad_(), labels).backward(), batches)


def _fresh_step(build: Callable[[], Any], curvature: str, batches: Tensor, labels: Tensor) -> Operation:
    return _step(build() if curvature == "none" else NewtonLoss(build(), curvature), batches, labels)


def _squared(path: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda costs, labels: (path(costs) - labels).square().sum() / len(costs)


def _exact(name: str, costs: Tensor, graph: Graph | Grid | None = None, *, one_call: bool = False) -> Case:
    peer = ScipyPaths(graph or Grid(), costs[0], one_call=one_call)
    ours, peer_name = (
        partial(shortest_path, graph=graph),
        "scipy, one block graph" if one_call else "scipy loop",
    )
    return Case(f"shortest_path, {name}", _each(ours, costs), peer_name, _each(peer, costs))


def _road_cases(*sizes: int) -> Iterator[Case]:
    smaller = None
    for nodes in sizes:
        roads = road_network(nodes)
        ends = [random_ends(roads, BATCH, seed) for seed in range(_DISTINCT_BATCHES)]
        trips = [roads.graph.between(*pairs) for pairs in ends]
        batches = [(shortest_path(roads.times, graph, sparse=True), graph) for graph in trips]
        costs, name = roads.graph.costs.float(), f"RouteLoss step, {BATCH} trips on {nodes:,} nodes"
        ours = _trip_step(RouteLoss(), costs, batches)
        origins = [pairs[0] for pairs in ends]
        yield Case(name, ours, "scipy's Dijkstra alone", _each(scipy_distances(roads.graph), origins))
        if nodes <= 1000:
            sampled = _trip_step(FenchelYoungLoss(shortest_path, sigma=0.1), costs, batches)
            yield Case(name, ours, "our Fenchel-Young", sampled)
        if smaller is not None:
            yield Case(name, ours, "the same on a tenth of the arcs", smaller)
        smaller = ours


def _trip_step(loss: Callable[..., Tensor], costs: Tensor, batches: list[tuple[Tensor, Graph]]) -> Operation:
    return _each(lambda batch: loss(costs.detach().requires_grad_(), *batch).backward(), batches)


def _terrain_cases() -> Iterator[Case]:
    """The two losses take about as many steps to the same score."""
    task, generator = PathTask(), torch.Generator().manual_seed(0)
    model, batches = task.build_model(), [task.sample(generator) for _ in range(_DISTINCT_BATCHES)]
    priced = [(model(tiles).detach(), labels) for tiles, labels in batches]

    def steps(loss: Callable[..., Tensor]) -> tuple[Operation, Operation]:
        return (
            _each(lambda batch: loss(batch[0].detach().requires_grad_(), batch[1]).backward(), priced),
            _each(lambda batch: loss(model(batch[0]), batch[1]).backward(), batches),
        )

    ours, peers = steps(RouteLoss(0.02)), steps(FenchelYoungLoss(shortest_path, sigma=0.1))
    for name, own, peer in zip(("terrain", "terrain, with its model"), ours, peers, strict=True):
        yield Case(f"RouteLoss step, {name}", own, "our Fenchel-Young", peer)


def _pyepo_cases() -> Iterator[Case]:
    """Both sides get the true solutions beforehand, and the same model, optimiser and batches."""
    from pyepo.func import SPOPlus, perturbedFenchelYoung

    from ..paths.pyepo_peer import CompiledGridModel

    for side, epochs in ((5, 4), (20, 1)):
        grid = one_way_grid(side)
        solver, model = partial(shortest_path, graph=grid), CompiledGridModel(grid)
        features, costs = features_and_costs(1000 if side == 5 else 256, len(grid.edges), seed=0)
        paths, spo_plus = solver(costs), SPOPlusLoss(solver)
        fit = partial(fit_linear, features=features, seed=0, epochs=epochs)
        stored = costs, paths, (costs * paths).sum(1, keepdim=True)
        yield Case(
            f"SPO+ training, PyEPO's {side}×{side} grid",
            partial(fit, lambda p, c, w, loss=spo_plus: loss(p, c, true_solution=w), labels=stored[:2]),
            "PyEPO, compiled solver",
            partial(fit, SPOPlus(model), labels=stored),
        )
        yield Case(
            f"Fenchel-Young training, PyEPO's {side}×{side} grid",
            partial(fit, FenchelYoungLoss(solver), labels=[paths]),
            "PyEPO, compiled solver",
            partial(fit, perturbedFenchelYoung(model), labels=[paths]),
        )


def _exact_sweep() -> Iterator[Case]:
    for batch, side in ((1, 8), (1, 96), (100, 8), (100, 41), (100, 96), (4096, 8), (4096, 17)):
        yield _exact(f"{batch}×{side}×{side}", _costs(batch, side, side), one_call=batch > 1 and side == 8)
    yield _exact("100×20×50 float64", _costs(100, 20, 50, dtype=torch.float64))
    yield _exact("100×21×21 transposed", _costs(100, 21, 21).mT)
    yield _exact("100×21×21 with walls", _with_walls(_costs(100, 21, 21)))
    yield _exact("100×21×21, 4 neighbours", _costs(100, 21, 21), Grid(4))
    for batch, nodes in ((1, 50), (1, 20_000), (100, 5000)):
        graph = _sparse_graph(nodes)
        yield _exact(f"{batch} × graph of {nodes:,} nodes", _costs(batch, len(graph.edges)), graph)


def _relaxed_sweep() -> Iterator[Case]:
    graph = _sparse_graph(500)
    for name, costs, layout, steps, loop in (
        ("1×8×8", _costs(1, 8, 8), Grid(), 17, "for"),
        ("1×96×96", _costs(1, 96, 96), Grid(), 130, "for"),
        ("100×21×21", _costs(100, 21, 21), Grid(), 43, "for"),
        ("4096×8×8", _costs(4096, 8, 8), Grid(), 12, "for"),
        ("100×9×9 float64, while", _costs(100, 9, 9, dtype=torch.float64), Grid(), 19, "while"),
        ("100×9×9 transposed, walls", _with_walls(_costs(100, 9, 9)).mT, Grid(), 19, "for"),
        ("100 × graph of 500 nodes", _costs(100, len(graph.edges)), graph, 32, "for"),
    ):
        labels = shortest_path(costs[0], layout)
        options: dict[str, Any] = {"graph": layout, "steps": steps, "loop": loop}
        ours, peer = (
            _step(_squared(partial(path, **options)), costs, labels)
            for path in (soft_shortest_path, unfused_soft_path)
        )
        yield Case(f"soft_shortest_path step, {name}", ours, "unfused torch", peer)

    for batch, side in ((1, 8), (20, 8)):
        costs, labels = _problem(batch, side, side)
        for curvature in ("fisher", "sample_fisher", "hessian"):
            options = {"graph": Grid(), "steps": 12, "loop": "for"}
            ours, peer = (
                _step(NewtonLoss(_squared(partial(path, **options)), curvature), costs, labels)
                for path in (soft_shortest_path, unfused_soft_path)
            )
            name = f"soft_shortest_path, {curvature} step, {batch}×{side}×{side}"
            yield Case(name, ours, "unfused torch", peer)


def _loss_sweep() -> Iterator[Case]:
    """Each of our steps, Newton or not, beside the plain step of the same method around scipy."""
    for batch, side in ((1, 8), (100, 15), (1, 29), (20, 48), (1, 96)):
        costs, labels = _problem(batch, side, side)
        for method, (build, peer_loss, curvatures) in PEER_LOSSES.items():
            peer = _step(partial(peer_loss, ScipyPaths(Grid(), costs[0])), costs, labels)
            for curvature in curvatures:
                name, start = (
                    f"{method}, {curvature}, {batch}×{side}×{side}",
                    partial(_fresh_step, build, curvature, costs, labels),
                )
                if curvature == "hessian":
                    yield Case(
                        f"{name}, mean of {RUN}", from_the_start(start), "plain step on scipy", peer, RUN
                    )
                else:
                    yield Case(name, start(), "plain step on scipy", peer)

    model, (costs, labels) = SmallCosts(), _problem(100, 15, 15)
    tiles = torch.randint(256, (100, 15, 15, 8, 8, 3), dtype=torch.uint8)
    build, peer_loss, _ = PEER_LOSSES["Fenchel-Young"]
    loss, scipy_paths = NewtonLoss(build(), "hessian"), ScipyPaths(Grid(), costs[0])
    yield Case(
        "Fenchel-Young, hessian, with a model, 100×15×15",
        lambda: loss(model(tiles), labels).backward(),
        "plain step on scipy",
        lambda: peer_loss(scipy_paths, model(tiles), labels).backward(),
    )

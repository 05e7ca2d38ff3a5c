"""Shortest paths beside scipy and the unfused torch definitions, and the list of this area's cases."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from newton_algorithms import Graph, Grid, shortest_path, soft_shortest_path

from ... import NewtonLoss
from . import path_losses
from .path_peers import ScipyPaths, ScipyTrips, UnfusedRoutes, unfused_soft_path
from .path_steps import (
    DISTINCT_BATCHES,
    Sides,
    deferred,
    describe,
    each,
    problems,
    random_costs,
    step,
    with_walls,
)
from .timing import Case

Problems = Callable[[], tuple[Tensor, Graph | Grid]]


def cases(wide: bool) -> Iterator[Case]:
    if wide:
        yield from _exact_sweep()
        yield from _trip_sweep()
        yield from _flow_sweep()
        yield from _relaxed_sweep()
        yield from path_losses.sweep()
        return
    yield _exact(*_named(70, 12, 12))
    yield _exact(*_named(70, 12, 12), one_call=True)
    yield _exact(*_named(70, 30, 30))
    yield _exact(*_named(70, 1000))
    yield from path_losses.headline()


def _named(*shape: int) -> tuple[str, Problems]:
    return describe(shape), partial(problems, shape)


def _squared(path: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda costs, labels: (path(costs) - labels).square().sum() / len(costs)


def _exact(name: str, make: Problems, *, one_call: bool = False) -> Case:
    def build() -> Sides:
        costs, graph = make()
        peer = ScipyPaths(graph, costs[0], one_call=one_call)
        return each(partial(shortest_path, graph=graph), costs), each(peer, costs)

    return deferred(f"shortest_path, {name}", "scipy, one block graph" if one_call else "scipy loop", build)


def _exact_sweep() -> Iterator[Case]:
    for batch, side in ((1, 8), (1, 96), (100, 8), (100, 41), (100, 96), (4096, 8), (4096, 17)):
        yield _exact(*_named(batch, side, side), one_call=batch > 1 and side == 8)
    yield _exact("100×20×50 float64", lambda: (random_costs(100, 20, 50, dtype=torch.float64), Grid()))
    yield _exact("100×21×21 transposed", lambda: (random_costs(100, 21, 21).mT, Grid()))
    yield _exact("100×21×21 with walls", lambda: (with_walls(random_costs(100, 21, 21)), Grid()))
    yield _exact("100×21×21, 4 neighbours", lambda: (random_costs(100, 21, 21), Grid(4)))
    for shape in ((1, 50), (1, 20_000), (100, 5000)):
        yield _exact(*_named(*shape))


def _trip_sweep() -> Iterator[Case]:
    """Each call gets new ends, so ours includes `between` or the `Grid`."""
    for shape in ((2, 60), (48, 3000), (3, 9, 9), (60, 25, 25)):
        yield deferred(f"shortest_path, own ends, {describe(shape)}", "scipy loop", _trips, shape, shape[0])
    for shape, count, sources in (((1, 700), 300, None), ((1, 33, 33), 200, 1)):
        name = f"shortest_path, {count} trips{' from one source' * bool(sources)}, {describe(shape)}"
        yield deferred(name, "scipy, one call", _trips, shape, count, sources)


def _trips(shape: tuple[int, ...], count: int, sources: int | None = None) -> Sides:
    costs, graph = problems(shape)
    peer = ScipyTrips(graph, costs[0])

    def draw(count: int) -> Tensor:
        """On the host, as a `DataLoader` gives them."""
        ends = [torch.randint(size, (count,), device="cpu") for size in shape[1:]]
        return ends[0] if isinstance(graph, Graph) else torch.stack(ends, -1)

    between = graph.between if isinstance(graph, Graph) else partial(Grid, 8)
    batches = [(costs[k], draw(sources or count), draw(count)) for k in range(DISTINCT_BATCHES)]
    return (
        each(lambda batch: shortest_path(batch[0], between(*batch[1:])), batches),
        each(lambda batch: peer(*batch), batches),
    )


def _flow_sweep() -> Iterator[Case]:
    def build(shape: tuple[int, ...]) -> Sides:
        costs, graph = problems(shape)
        labels, peer = shortest_path(costs[0], graph), UnfusedRoutes(graph, costs[0])
        ours = partial(soft_shortest_path, graph=graph)
        return step(_squared(ours), costs, labels), step(_squared(peer.flow), costs, labels)

    for shape in ((1, 7, 11), (40, 14, 14), (1, 45, 45), (30, 400)):
        yield deferred(f"route flow step, {describe(shape)}", "unfused torch", build, shape)


def _relaxed(make: Problems, steps: int, loop: str = "for", curvature: str | None = None) -> Sides:
    costs, graph = make()
    labels = shortest_path(costs[0], graph)
    options: dict[str, Any] = {"graph": graph, "steps": steps, "loop": loop}
    losses = (_squared(partial(path, **options)) for path in (soft_shortest_path, unfused_soft_path))
    ours, peer = (step(NewtonLoss(loss, curvature) if curvature else loss, costs, labels) for loss in losses)
    return ours, peer


def _relaxed_sweep() -> Iterator[Case]:
    for name, *arguments in (
        (*_named(1, 8, 8), 17),
        (*_named(1, 96, 96), 130),
        (*_named(100, 21, 21), 43),
        (*_named(4096, 8, 8), 12),
        (
            "100×9×9 float64, while",
            lambda: (random_costs(100, 9, 9, dtype=torch.float64), Grid()),
            19,
            "while",
        ),
        ("100×9×9 transposed, walls", lambda: (with_walls(random_costs(100, 9, 9)).mT, Grid()), 19),
        (*_named(100, 500), 32),
    ):
        yield deferred(f"soft_shortest_path step, {name}", "unfused torch", _relaxed, *arguments)
    for size, make in (_named(1, 8, 8), _named(20, 8, 8)):
        for curvature in ("fisher", "sample_fisher", "hessian"):
            name = f"soft_shortest_path, {curvature} step, {size}"
            yield deferred(name, "unfused torch", _relaxed, make, 12, "for", curvature)

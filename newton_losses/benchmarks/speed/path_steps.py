"""The inputs and the steps from which the path cases are made."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import cycle
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from newton_algorithms import Graph, Grid, shortest_path

from ... import NewtonLoss
from .timing import RUN, Case, Operation, from_the_start

DISTINCT_BATCHES = 8  # a branch predictor learns a single small batch by heart

# Ours, and the peer.
Sides = tuple[Operation, Operation]


def deferred(name: str, peer_name: str, build: Callable[..., Sides], *args: Any, steps: int = 1) -> Case:
    """A case that `build(*args)` makes on its first call, so that one that is skipped costs nothing."""
    device = torch.empty(0).device

    @cache
    def sides() -> Sides:
        torch.manual_seed(0)
        with device:
            return build(*args)

    return Case(name, lambda: sides()[0](), peer_name, lambda: sides()[1](), steps)


def random_costs(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return 0.8 + 8.4 * torch.rand(DISTINCT_BATCHES, *shape, dtype=dtype)


def with_walls(costs: Tensor) -> Tensor:
    walls = torch.rand(costs.shape) < 0.2
    walls[..., 0, :] = walls[..., -1] = False  # one way stays open
    return costs.masked_fill(walls, torch.inf)


def sparse_graph(nodes: int) -> Graph:
    """Three edges per node, crossed to the node that is most moves away."""
    g = nx.connected_watts_strogatz_graph(nodes, 6, 0.1, seed=0)
    return Graph.from_networkx(g, 0, list(nx.single_source_shortest_path_length(g, 0))[-1])


def problems(shape: tuple[int, ...]) -> tuple[Tensor, Graph | Grid]:
    """Batches of costs on a grid (batch, height, width), or on a graph (batch, nodes)."""
    if len(shape) == 3:
        return random_costs(*shape), Grid()
    graph = sparse_graph(shape[1])
    return random_costs(shape[0], len(graph.edges)), graph


def describe(shape: tuple[int, ...]) -> str:
    """The argument of `problems`, in words."""
    return "×".join(map(str, shape)) if len(shape) == 3 else f"{shape[0]} × graph of {shape[1]:,} nodes"


def labelled(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    costs = random_costs(*shape)
    return costs, shortest_path(costs[0])


def each(function: Callable[[Any], object], batches: Iterable[Any]) -> Operation:
    inputs = cycle(batches)
    return lambda: function(next(inputs))


def step(loss: Callable[..., Tensor], batches: Tensor, *labels: Any) -> Operation:
    return each(lambda costs: loss(costs.detach().requires_grad_(), *labels).backward(), batches)


def newton_step(build: Callable[[], Any], curvature: str, batches: Tensor, *labels: Any) -> Operation:
    """One step of the loss under this curvature, or a fresh wrapper's first `RUN` for the Hessian."""

    def start() -> Operation:
        return step(build() if curvature == "none" else NewtonLoss(build(), curvature), batches, *labels)

    return from_the_start(start) if curvature == "hessian" else start()


def newton_case(name: str, peer_name: str, build: Callable[..., Sides], curvature: str, *args: Any) -> Case:
    """A case whose own side is a `newton_step`, from `build(curvature, *args)`."""
    name, steps = (f"{name}, mean of {RUN}", RUN) if curvature == "hessian" else (name, 1)
    return deferred(name, peer_name, build, curvature, *args, steps=steps)

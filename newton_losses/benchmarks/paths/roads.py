"""A generated road network, and the learning of its arcs' costs from trips."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_algorithms import Graph, regret, shortest_path

BATCH = 64

_NODES_PER_ZONE = 8
_BLOCKS_BETWEEN_ARTERIES = 5
_MISSING_STREETS = 0.3


class Roads(NamedTuple):
    """`graph.costs` are the arcs' lengths. Trips run between the `zones`, by the hidden `times`."""

    graph: Graph
    times: Tensor
    zones: Tensor


def road_network(nodes: int, seed: int = 0) -> Roads:
    """Two-way streets on a jittered lattice with gaps, faster arteries, and zones on free connectors."""
    rng = np.random.default_rng(seed)
    zones = nodes // _NODES_PER_ZONE
    side = math.isqrt(nodes - zones)
    corner = np.arange(side * side).reshape(side, side)
    places = np.stack(np.divmod(corner.ravel(), side), 1) + rng.uniform(-0.3, 0.3, (side * side, 2))
    across = np.stack([corner[:, :-1].ravel(), corner[:, 1:].ravel()], 1)
    down = np.stack([corner[:-1].ravel(), corner[1:].ravel()], 1)
    lines = np.concatenate([across[:, 0] // side, down[:, 0] % side])
    is_artery = lines % _BLOCKS_BETWEEN_ARTERIES == 0
    # Rows stay whole and arteries join them, so every trip is possible.
    is_built = is_artery | (np.arange(len(lines)) < len(across)) | (rng.random(len(lines)) > _MISSING_STREETS)
    streets, is_artery = np.concatenate([across, down])[is_built], is_artery[is_built]
    connectors = np.stack(
        [np.arange(side * side, nodes), rng.integers(side * side, size=nodes - side * side)], 1
    )

    free = np.zeros(len(connectors))
    lengths = np.concatenate([np.linalg.norm(places[streets[:, 0]] - places[streets[:, 1]], axis=1), free])
    paces = np.concatenate([np.where(is_artery, 0.5, 1.0), free])
    times = np.tile(lengths * paces, 2) * rng.lognormal(0, 0.4, 2 * len(lengths))
    edges = np.concatenate([streets, connectors])
    arcs = np.concatenate([edges, edges[:, ::-1]])
    graph = Graph(arcs, directed=True, nodes=range(nodes), costs=np.tile(lengths, 2))
    return Roads(graph, torch.from_numpy(times), torch.from_numpy(connectors[:, 0].copy()))


def random_ends(roads: Roads, count: int, seed: int) -> Tensor:
    """(2, count): origins and destinations."""
    generator = torch.Generator().manual_seed(seed)
    return roads.zones[torch.randint(len(roads.zones), (2, count), generator=generator, device="cpu")]


def share_optimal(roads: Roads, costs: Tensor, ends: Tensor) -> float:
    """The share of these trips for which `costs` give a quickest route."""
    regrets = regret(shortest_path, costs.double(), roads.times, roads.graph.between(*ends))
    return (regrets < 1e-9).double().mean().item()


def learn_costs(
    roads: Roads, loss: Callable[..., Tensor], ends: Tensor, steps: int, learning_rate: float = 0.03
) -> Tensor:
    """Fit a factor on each arc's length to the routes driven between `ends`, and return the costs."""
    torch.manual_seed(0)
    routes = shortest_path(roads.times, roads.graph.between(*ends), sparse=True)
    lengths = roads.graph.costs.float()
    log_factors = torch.zeros_like(lengths, requires_grad=True)
    optimizer = torch.optim.Adam([log_factors], learning_rate, fused=True)
    batches = [
        (routes.index_select(0, chosen).coalesce(), roads.graph.between(*ends[:, chosen]))
        for chosen in torch.randperm(ends.shape[1]).split(BATCH)
    ]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1.0, 2 * (1 - step / steps))
        optimizer.zero_grad()
        loss(lengths * log_factors.exp(), *batches[step % len(batches)]).backward()
        optimizer.step()
    return lengths * log_factors.detach().exp()

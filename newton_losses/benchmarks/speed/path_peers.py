"""What a careful user would write without this library, as peers for the path timings."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import block_diag, csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from newton_algorithms import Graph, Grid
from newton_algorithms.paths._bellman_ford.definition import Problem, soft_path
from newton_algorithms.paths._route_flow.definition import soft_distances
from newton_algorithms.paths._trips import SOURCE, TARGET, plan_trips

from ..paths.losses import METHODS, build_loss

Solver = Callable[[Tensor], Tensor]

_SIGMA, _SAMPLES, _STEP, _TEMPERATURE = 0.1, 10, 20.0, 0.1


def _on_host(costs: Tensor) -> np.ndarray:
    return costs.detach().cpu().double().numpy()


def _beside(result: np.ndarray, costs: Tensor) -> Tensor:
    return torch.from_numpy(result) if costs.is_cpu else torch.from_numpy(result).to(costs.device)


class ScipyPaths:
    """Builds its sparse matrix once, and only swaps the weights.

    With `one_call`, a batch shaped like `example` is one block-diagonal graph: faster for small grids.
    """

    def __init__(self, graph: Graph | Grid, example: Tensor, *, one_call: bool = False) -> None:
        trips = plan_trips(example, *graph._operands(example))
        (starts, tails, slots), self._is_grid = trips.topology.entering, trips.topology.is_grid
        self._source, self._target = trips.table[0, (SOURCE, TARGET)].tolist()
        self._nodes, self._size, self._one_call = len(starts) - 1, example[0].numel(), one_call
        # Rows hold the entering arcs, so the search runs from the target to the source.
        self._matrix = csr_array((np.ones(len(tails)), tails.astype(np.int32), starts.astype(np.int32)))
        self._paid = (tails if self._is_grid else slots).astype(np.intp)
        heads = np.repeat(np.arange(self._nodes), np.diff(starts))
        self._slots = dict(
            zip(zip(heads.tolist(), tails.tolist(), strict=True), self._paid.tolist(), strict=True)
        )
        if one_call:
            self._matrix = csr_array(block_diag([self._matrix] * len(example), format="csr"))

    def __call__(self, costs: Tensor) -> Tensor:
        rows = _on_host(costs).reshape(-1, self._size)
        paths = np.zeros(rows.shape, np.float32)
        if self._one_call:
            offsets = np.arange(len(rows)) * self._nodes
            following, cells = (
                self._search(rows.ravel()[self._matrix.indices], offsets),
                offsets + self._source,
            )
            while len(cells := cells[cells >= 0]):
                paths.ravel()[cells], cells = 1, following[cells]
        else:
            for row, path in zip(rows, paths, strict=True):
                following, node = self._search(row[self._paid], 0), self._source
                while node != self._target:
                    node, previous = following.item(node), node
                    path[self._slots[node, previous]] = 1
            if self._is_grid:
                paths[:, self._target] = 1
        return _beside(paths.reshape(costs.shape), costs)

    def _search(self, weights: np.ndarray, offsets: Any) -> np.ndarray:
        self._matrix.data = weights
        return dijkstra(
            self._matrix, indices=offsets + self._target, return_predecessors=True, min_only=True
        )[1]


class ScipyTrips:
    """Paths from each problem's own source, on a grid or on an undirected graph on the nodes 0, 1, ...

    One row of costs serves all the trips with one call, and their paths are then traced together.
    """

    def __init__(self, graph: Graph | Grid, example: Tensor) -> None:
        topology = plan_trips(example, *graph._operands(example)).topology
        starts, neighbours, slots = (x.astype(np.int32) for x in topology.leaving)
        self._matrix, self._paid = csr_array((np.ones(len(slots)), neighbours, starts)), slots.astype(np.intp)
        self._width = example.shape[-1] if topology.is_grid else None
        if not topology.is_grid:
            self._slots = csr_array((slots, neighbours, starts)).toarray()

    def __call__(self, costs: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        rows = _on_host(costs).reshape(len(costs), -1)
        first, nodes = self._nodes(sources), self._nodes(targets)
        trips, paths = np.arange(len(nodes)), np.zeros((len(nodes), rows.shape[1]), np.float32)
        if len(rows) > 1:
            for row, node, source, path in zip(rows, nodes.tolist(), first.tolist(), paths, strict=True):
                before = self.search(row, source)[1]
                while (previous := before.item(node)) >= 0:
                    path[node if self._width else self._slots.item(previous, node)], node = 1, previous
        else:
            roots, tree = np.unique(first, return_inverse=True)
            before, tree, left = self.search(rows[0], roots)[1], np.broadcast_to(tree, len(trips)), trips
            while len(left):
                previous = before[tree[left], nodes]
                goes_on = previous >= 0
                left, heads, nodes = left[goes_on], nodes[goes_on], previous[goes_on]
                paths[left, heads if self._width else self._slots[nodes, heads]] = 1
        if self._width:
            paths[trips, first] = 1
        return _beside(paths.reshape(-1, *costs.shape[1:]), costs)

    def search(self, row: np.ndarray, sources: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each node's distance and predecessor."""
        self._matrix.data = row[self._paid]
        return dijkstra(self._matrix, indices=sources, return_predecessors=True)

    def _nodes(self, ends: Tensor) -> np.ndarray:
        given = ends.numpy(force=True)
        return given[:, 0] * self._width + given[:, 1] if self._width else given


class UnfusedRoutes:
    """Route flow and its loss by autograd through the torch definition, with the nodes ordered by scipy."""

    def __init__(self, graph: Graph | Grid, example: Tensor) -> None:
        self._trips, self._scipy = plan_trips(example, *graph._operands(example)), ScipyTrips(graph, example)

    def flow(self, costs: Tensor) -> Tensor:
        return torch.autograd.grad(self._distances(costs).sum(), costs, create_graph=True)[0]

    def loss(self, costs: Tensor, routes: Tensor) -> Tensor:
        return ((costs * routes).sum() - self._distances(costs).sum()) / len(costs)

    def _distances(self, costs: Tensor) -> Tensor:
        rows, (source, target) = costs.flatten(1), self._trips.table[0, (SOURCE, TARGET)]
        ranks = np.stack([self._scipy.search(row, source)[0] for row in _on_host(rows)])
        ranks[ranks > ranks[:, target, None]] = np.inf  # sweeps beyond the target would be wasted
        return soft_distances(self._trips, _beside(ranks, costs), rows, _TEMPERATURE)


def scipy_assignments(costs: Tensor) -> Tensor:
    problems = _on_host(costs).reshape(-1, *costs.shape[-2:])
    masks = np.zeros(problems.shape, np.float32)
    for problem, mask in zip(problems, masks, strict=True):
        mask[linear_sum_assignment(problem)] = 1
    return _beside(masks.reshape(costs.shape), costs)


def scipy_distances(graph: Graph) -> Callable[[Tensor], Tensor]:
    """Only the distances from some origins, in a directed graph on the nodes 0, 1, ..."""
    tails, heads = np.array(graph.edges, np.int32).T
    matrix = csr_array((graph.costs.numpy(force=True), (tails, heads)), shape=(len(graph.nodes),) * 2)
    return lambda origins: _beside(dijkstra(matrix, indices=origins.unique().numpy(force=True)), graph.costs)


def unfused_soft_path(costs: Tensor, graph: Graph | Grid, steps: int, loop: str) -> Tensor:
    trips = plan_trips(costs, *graph._operands(costs))
    source, target = trips.table[0, (SOURCE, TARGET)].tolist()
    problem = Problem(trips.topology, source, target, 10.0, steps, loop == "while")
    return soft_path(problem, costs.flatten(1))[0].reshape(costs.shape)


def plain_regret(solver: Solver, predicted: Tensor, true: Tensor) -> Tensor:
    return (true * (solver(predicted) - solver(true))).sum((-2, -1))


def _noisy_paths(solver: Solver, costs: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.randn(_SAMPLES, *costs.shape, device=costs.device)
    return solver((costs.detach() + _SIGMA * noise).clamp(min=0)), noise


# Each of these returns a value that has the method's gradient.


def plain_spo_plus(solver: Solver, predicted: Tensor, true: Tensor) -> Tensor:
    """Scipy's Dijkstra takes no negative costs, so they are clamped."""
    gap = solver(true) - solver((2 * predicted.detach() - true).clamp(min=0))
    return (predicted * gap).sum() * (2 / len(predicted))


def _fenchel_young(solver: Solver, costs: Tensor, labels: Tensor) -> Tensor:
    return (costs * (labels - _noisy_paths(solver, costs)[0].mean(0))).sum() / len(costs)


def plain_assignment_loss(costs: Tensor, labels: Tensor) -> Tensor:
    """Fenchel-Young for a solver that needs no clamp."""
    noisy = costs.detach() + _SIGMA * torch.randn(_SAMPLES, *costs.shape, device=costs.device)
    return (costs * (labels - scipy_assignments(noisy).mean(0))).sum() / len(costs)


def _smoothed_algorithm(solver: Solver, costs: Tensor, labels: Tensor) -> Tensor:
    paths, noise = _noisy_paths(solver, costs)
    slopes = ((paths - solver(costs)) * 2 * (paths.mean(0) - labels)).sum((-2, -1), keepdim=True)
    return (costs * (slopes * noise).mean(0)).sum() / (_SIGMA * len(costs))


def _blackbox(solver: Solver, costs: Tensor, labels: Tensor) -> Tensor:
    moved = (costs.detach() + _STEP * (1 - 2 * labels) / len(costs)).clamp(min=0)
    return (costs * (solver(moved) - solver(costs))).sum() / _STEP


def _imle(solver: Solver, costs: Tensor, labels: Tensor) -> Tensor:
    noisy = (costs + _SIGMA * torch.rand_like(costs).log().neg().log()).clamp(min=0)
    return _blackbox(solver, noisy, labels)


def _ours(method: str) -> Callable[[], Callable[..., Tensor]]:
    return lambda: build_loss(method, METHODS[method], batch=70, sweeps=25)


# By name: a maker of our loss, its peer, and the curvatures that it supports.
PEER_LOSSES = {
    "Fenchel-Young": (_ours("fenchel_young"), _fenchel_young, ("none", "fisher", "sample_fisher", "hessian")),
    "smoothed": (_ours("smoothed_algorithm"), _smoothed_algorithm, ("none", "hessian")),
    "blackbox": (_ours("blackbox"), _blackbox, ("none", "fisher")),
    "I-MLE": (_ours("imle"), _imle, ("none",)),
}

"""What a careful user would write without this library, as peers for the path timings."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse import block_diag, csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from newton_algorithms import Graph, Grid
from newton_algorithms.paths._bellman_ford.definition import Problem, soft_path
from newton_algorithms.paths._trips import SOURCE, TARGET, plan_trips

from ..paths.losses import METHODS, build_loss

_SIGMA, _SAMPLES, _STEP = 0.1, 10, 20.0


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
        rows = costs.detach().double().numpy().reshape(-1, self._size)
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
        return torch.from_numpy(paths).view(costs.shape)

    def _search(self, weights: np.ndarray, offsets: Any) -> np.ndarray:
        self._matrix.data = weights
        return dijkstra(
            self._matrix, indices=offsets + self._target, return_predecessors=True, min_only=True
        )[1]


def scipy_distances(graph: Graph) -> Callable[[Tensor], np.ndarray]:
    """Only the distances from some origins, in a directed graph on the nodes 0, 1, ..."""
    tails, heads = np.array(graph.edges, np.int32).T
    matrix = csr_array((graph.costs.numpy(), (tails, heads)), shape=(len(graph.nodes),) * 2)
    return lambda origins: dijkstra(matrix, indices=origins.unique().numpy())


def unfused_soft_path(costs: Tensor, graph: Graph | Grid, steps: int, loop: str) -> Tensor:
    trips = plan_trips(costs, *graph._operands(costs))
    source, target = trips.table[0, (SOURCE, TARGET)].tolist()
    problem = Problem(trips.topology, source, target, 10.0, steps, loop == "while")
    return soft_path(problem, costs.flatten(1))[0].reshape(costs.shape)


def _noisy_paths(solver: ScipyPaths, costs: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.randn(_SAMPLES, *costs.shape)
    return solver((costs.detach() + _SIGMA * noise).clamp(min=0)), noise


# Each of these returns a value that has the method's gradient.


def _fenchel_young(solver: ScipyPaths, costs: Tensor, labels: Tensor) -> Tensor:
    return (costs * (labels - _noisy_paths(solver, costs)[0].mean(0))).sum() / len(costs)


def _smoothed_algorithm(solver: ScipyPaths, costs: Tensor, labels: Tensor) -> Tensor:
    paths, noise = _noisy_paths(solver, costs)
    slopes = ((paths - solver(costs)) * 2 * (paths.mean(0) - labels)).sum((-2, -1), keepdim=True)
    return (costs * (slopes * noise).mean(0)).sum() / (_SIGMA * len(costs))


def _blackbox(solver: ScipyPaths, costs: Tensor, labels: Tensor) -> Tensor:
    moved = (costs.detach() + _STEP * (1 - 2 * labels) / len(costs)).clamp(min=0)
    return (costs * (solver(moved) - solver(costs))).sum() / _STEP


def _imle(solver: ScipyPaths, costs: Tensor, labels: Tensor) -> Tensor:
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

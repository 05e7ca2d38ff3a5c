"""PyEPO with the fastest solver that it can be given. Importing this needs pyepo."""

from typing import Any

import numpy as np
from pyepo.model.opt import optModel

from newton_algorithms import Graph

from ..._core.launcher import jit
from ..._core.simd import Array


@jit
def _cheapest_path(costs: Array, tails: Array, heads: Array) -> tuple[Array, float]:
    """One sweep, as each arc is listed after all those into its tail. The last node is the target."""
    distance, entry = np.full(heads[-1] + 1, np.inf), np.empty(heads[-1] + 1, np.int64)
    distance[0] = 0.0
    for arc in range(len(costs)):
        offer = distance[tails[arc]] + costs[arc]
        if offer < distance[heads[arc]]:
            distance[heads[arc]], entry[heads[arc]] = offer, arc
    path, node = np.zeros(len(costs), np.float32), heads[-1]
    while node:
        path[entry[node]], node = 1, tails[entry[node]]
    return path, distance[-1]


class CompiledGridModel(optModel):
    """A compiled dynamic program for `one_way_grid`, in place of PyEPO's linear programs."""

    def __init__(self, grid: Graph) -> None:
        self._tails, self._heads = np.array(grid.edges).T.copy()
        super().__init__()

    def _getModel(self) -> tuple[None, range]:
        return None, range(len(self._tails))

    def setObj(self, c: Any) -> None:
        self._costs = c

    def solve(self) -> tuple[Array, float]:
        return _cheapest_path(self._costs, self._tails, self._heads)

"""Tells which paths of a search are the only shortest ones, and so the same from whichever end it starts."""

import numpy as np
from numba import uint64

from newton_losses._core.launcher import helper
from newton_losses._core.simd import Array, Arrays

from .search import Search


@helper
def least_cost(costs: Array) -> float:
    least = np.inf
    for cost in costs:
        least = min(least, cost)
    return least


@helper
def find_margins(
    arcs: Arrays, costs: Array, is_grid: bool, cheapest: float, search: Search, settled: int, margins: Array
) -> None:
    """For each settled node, a lower bound on how much more any other path from the root costs.

    `costs` is as `load_costs` leaves it, and none is below `cheapest`.
    """
    (starts, neighbours, _), (distance, _, parent, entry, order) = arcs, search[:5]
    unsettled_offer = distance[order[settled - 1]] + cheapest
    for v in order[:settled]:
        margins[v] = unsettled_offer - distance[v]
    for u in order[:settled]:
        for arc in range(uint64(starts[u]), uint64(starts[u + uint64(1)])):
            v = neighbours[arc]
            if parent[v] != u if is_grid else entry[v] != arc:
                margins[v] = min(margins[v], distance[u] + costs[v if is_grid else arc] - distance[v])
    margins[order[0]] = np.inf
    for v in order[1:settled]:
        margins[v] = min(margins[v], margins[parent[v]])

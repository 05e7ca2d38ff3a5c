"""Exact paths for a batch of trips, found from the target by a search or, if acyclic, by one sweep."""

import math

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from newton_losses._core.launcher import Kernel, count_workers, tasks_of
from newton_losses._core.simd import Arrays

from .._trips import INDEX, SOURCE, STORED, TARGET, Trips
from .margins import find_margins, least_cost
from .search import end_of_group, forget, load_costs, new_search, settle

# In place of a number of moves.
_UNREACHABLE, _NO_ROOM, _MAY_TIE = -1, -2, -3
# With fewer targets for each source, a search from the source would waste too much where paths tie.
_FEWEST_TARGETS = 8
_ROUNDING = 1e-15  # of a sum, for each of its terms
_NO_PLACES, _NO_COUNTS = np.empty((0, 0), np.int64), np.empty(0, np.int64)


def dijkstra(trips: Trips, shape: tuple[int, ...] | None) -> tuple[Tensor, Tensor]:
    """The paths' masks in this shape, or else the places of their ones; and their numbers of moves or −1.

    The search from the target decides between equally cheap paths. Where a source has many targets, one
    search from there first finds all the paths that tie with no other.
    """
    costs, table, found, sparse = trips.costs, trips.table, [], shape is None
    masks = np.zeros((0 if sparse else len(table), costs.shape[1]), costs.dtype)
    moves = np.empty(len(table), np.int64)
    if len(costs) < len(table):
        if _fan_out(trips):
            found = _launch(trips, trips.grouped_by(SOURCE), SOURCE, sparse, masks, moves)
            trips = trips._replace(table=table[moves[table[:, INDEX]] == _MAY_TIE])
        table = trips.grouped_by(TARGET)
    found += _launch(trips, table, TARGET, sparse, masks, moves)
    paths = np.concatenate(found) if shape is None else masks.reshape(shape)
    return torch.from_numpy(paths), torch.from_numpy(moves)


def _fan_out(trips: Trips) -> bool:
    """Whether far fewer searches would start from the sources than from the targets."""
    if trips.topology.is_acyclic or len(trips.table) < _FEWEST_TARGETS * len(trips.costs):
        return False
    first = trips.table[:, STORED] * trips.topology.nodes
    sources, targets = (len(set((first + trips.table[:, end]).tolist())) for end in (SOURCE, TARGET))
    return _FEWEST_TARGETS * sources <= targets


def _launch(
    trips: Trips, table: np.ndarray, root: int, sparse: bool, masks: np.ndarray, moves: np.ndarray
) -> list[np.ndarray]:
    """Solve these trips from the end in column `root`. If `sparse`, return the places of their ones."""
    entering, leaving, order, rank, is_grid = trips.topology
    arcs, nodes = leaving if len(order) or root == SOURCE else entering, len(entering.starts) - 1
    workers, options = count_workers(len(table), 0.03 * len(table) * nodes), (is_grid, sparse, root)
    if not sparse:
        _solve(
            workers, (trips.costs, table, *arcs, order, rank), options, (masks, _NO_PLACES, _NO_COUNTS, moves)
        )
        return []
    # The paths' lengths are unknown. Trips that find no room in the list are solved again with more.
    expected_moves, found = 4 * math.isqrt(nodes), []
    while True:
        room = nodes + expected_moves * (len(table) // workers)
        places, counts = np.empty((workers, room), np.int64), np.empty(workers, np.int64)
        _solve(workers, (trips.costs, table, *arcs, order, rank), options, (masks, places, counts, moves))
        found += [listed[:count] for listed, count in zip(places, counts, strict=True)]
        table, expected_moves = table[moves[table[:, INDEX]] == _NO_ROOM], 4 * expected_moves
        if not len(table):
            return found


@Kernel
def _solve(
    worker: int, workers: int, inputs: Arrays, options: tuple[bool, bool, int], outputs: Arrays
) -> None:
    costs, table, starts, neighbours, slots, order, rank = inputs
    (is_grid, sparse, root_column), (masks, places, counts, moves) = options, outputs
    goal_column, from_source = SOURCE + TARGET - root_column, root_column == SOURCE
    search = new_search(len(starts) - 1, len(neighbours))
    distance, parent, entry, touched = search[0], search[2], search[3], search[4]
    tasks, size, room = tasks_of(worker, workers, len(table)), costs.shape[1], places.shape[1]
    loaded, loaded_row = np.empty(max(size, len(slots))), -1
    margins, cheapest = np.empty(len(distance) if from_source else 0), 0.0
    first, listed = tasks.start, 0
    while first < tasks.stop:
        last = end_of_group(table, first, tasks.stop, root_column)
        row, root, reached = uint64(table[first, STORED]), uint64(table[first, root_column]), 0
        if listed > room or (is_grid and costs[row, root] == np.inf):
            pass
        elif len(order):  # written out, since a call would take as long as a small graph's sweep
            earliest = latest = np.int64(rank[root])
            for trip in range(first, last):
                earliest = min(earliest, np.int64(rank[table[trip, goal_column]]))
            distance[root], touched[0], reached = 0.0, root, int(1 + latest - earliest)
            for step in range(1, reached):
                u = touched[uint64(step)] = order[uint64(latest - step)]
                arc, stop, least = uint64(starts[u]), uint64(starts[u + uint64(1)]), np.inf
                best = arc
                while arc < stop:
                    offer = distance[neighbours[arc]] + costs[row, slots[arc]]
                    best, least = max(best, arc * uint64(offer <= least)), min(least, offer)
                    arc += uint64(1)
                if least < np.inf:
                    distance[u], parent[u], entry[u] = least, neighbours[best], best
        else:
            if table[first, STORED] != loaded_row:
                loaded_row = table[first, STORED]
                load_costs(costs[row], slots, is_grid, loaded)
                cheapest = least_cost(costs[row]) if from_source else 0.0
            goals = table[first:last, goal_column]
            settled, reached = settle((starts, neighbours, slots), loaded, is_grid, root, goals, search)
            if from_source:
                find_margins((starts, neighbours, slots), loaded, is_grid, cheapest, search, settled, margins)

        for trip in range(first, last):
            index, v = table[trip, INDEX], uint64(table[trip, goal_column])
            if from_source and listed <= room:
                length = distance[v] + (costs[row, root] if is_grid else 0.0)
                if not margins[v] > _ROUNDING * len(distance) * length:
                    moves[index] = _MAY_TIE
                    continue
            if listed > room or distance[v] == np.inf:
                moves[index] = _NO_ROOM if listed > room else _UNREACHABLE
                continue
            count = 0
            while v != root or is_grid:
                slot = v if is_grid else uint64(slots[entry[v]])
                if not sparse:
                    masks[uint64(index), slot] = 1
                elif listed + count < room:
                    places[worker, listed + count] = index * size + np.int64(slot)
                count += 1
                if v == root:
                    break
                v = uint64(parent[v])
            listed += count if sparse else 0
            moves[index] = _NO_ROOM if listed > room else count - is_grid
        forget(distance, touched, reached)
        first = last
    if sparse:
        counts[worker] = min(listed, room)

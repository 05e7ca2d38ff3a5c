"""Exact paths for a batch of trips, found from the target by a search or, if acyclic, by one sweep."""

import math

import numpy as np
from numba import uint64

from newton_losses._core.launcher import Kernel, count_workers, tasks_of
from newton_losses._core.simd import Arrays

from .._trips import INDEX, SOURCE, STORED, TARGET, Trips
from .search import end_of_group, forget, load_costs, new_search, settle

# In place of a number of moves.
_UNREACHABLE, _NO_ROOM = -1, -2


def dijkstra(trips: Trips, sparse: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The paths' masks (trips, costs) or the places of their ones, and their numbers of moves or −1."""
    topology, costs, table = trips.topology, trips.costs, trips.grouped_by(TARGET)
    arcs = topology.leaving if topology.is_acyclic else topology.entering
    masks = np.zeros((0 if sparse else len(table), costs.shape[1]), costs.dtype)
    moves, found = np.empty(len(table), np.int64), []
    # The paths' lengths are unknown. Trips that find no room in the list are solved again with more.
    expected_moves = 4 * math.isqrt(topology.nodes)
    while True:
        workers = count_workers(len(table), 0.03 * len(table) * topology.nodes)
        room = topology.nodes + expected_moves * (len(table) // workers) if sparse else 0
        places, counts = np.empty((workers, room), np.int64), np.empty(workers, np.int64)
        inputs = costs, table, *arcs, topology.order, topology.rank
        _solve(workers, inputs, (topology.is_grid, sparse), (masks, places, counts, moves))
        if not sparse:
            return masks, moves
        found += [listed[:count] for listed, count in zip(places, counts, strict=True)]
        table, expected_moves = table[moves[table[:, INDEX]] == _NO_ROOM], 4 * expected_moves
        if not len(table):
            return np.concatenate(found), moves


@Kernel
def _solve(worker: int, workers: int, inputs: Arrays, options: tuple[bool, bool], outputs: Arrays) -> None:
    costs, table, starts, neighbours, slots, order, rank = inputs
    (is_grid, sparse), (masks, places, counts, moves) = options, outputs
    search = new_search(len(starts) - 1, len(neighbours))
    distance, parent, entry, touched = search[0], search[2], search[3], search[4]
    tasks, size, room = tasks_of(worker, workers, len(table)), costs.shape[1], places.shape[1]
    loaded, loaded_row = np.empty(max(size, len(slots))), -1
    first, listed = tasks.start, 0
    while first < tasks.stop:
        last = end_of_group(table, first, tasks.stop, TARGET)
        row, target, reached = uint64(table[first, STORED]), uint64(table[first, TARGET]), 0
        if listed > room or (is_grid and costs[row, target] == np.inf):
            pass
        elif len(order):  # written out, since a call would take as long as a small graph's sweep
            earliest = latest = np.int64(rank[target])
            for trip in range(first, last):
                earliest = min(earliest, np.int64(rank[table[trip, SOURCE]]))
            distance[target], touched[0], reached = 0.0, target, int(1 + latest - earliest)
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
            sources = table[first:last, SOURCE]
            reached = settle((starts, neighbours, slots), loaded, is_grid, target, sources, search)[1]

        for trip in range(first, last):
            index, v = table[trip, INDEX], uint64(table[trip, SOURCE])
            if listed > room or distance[v] == np.inf:
                moves[index] = _NO_ROOM if listed > room else _UNREACHABLE
                continue
            count = 0
            while v != target or is_grid:
                slot = v if is_grid else uint64(slots[entry[v]])
                if not sparse:
                    masks[uint64(index), slot] = 1
                elif listed + count < room:
                    places[worker, listed + count] = index * size + np.int64(slot)
                count += 1
                if v == target:
                    break
                v = uint64(parent[v])
            listed += count if sparse else 0
            moves[index] = _NO_ROOM if listed > room else count - is_grid
        forget(distance, touched, reached)
        first = last
    counts[worker] = min(listed, room)

"""Exact paths for a batch of trips. The search runs from the target, against the arcs."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, count_workers, helper, tasks_of
from newton_losses._core.simd import Array, Arrays

from .._trips import INDEX, SOURCE, STORED, TARGET, Trips
from .search import Search, end_of_group, forget, new_search, settle

# In place of a number of moves.
_UNREACHABLE, _NO_ROOM = -1, -2


def dijkstra(trips: Trips, sparse: bool = False) -> tuple[Tensor, Tensor]:
    """The paths' masks (trips, costs) or the places of their ones, and their numbers of moves or −1."""
    topology, costs, table = trips.topology, trips.costs, trips.grouped_by(TARGET)
    masks = np.zeros((0 if sparse else len(table), costs.shape[1]), costs.dtype)
    moves, found = np.empty(len(table), np.int64), []
    # The paths' lengths are unknown. Trips that find no room in the list are solved again with more.
    expected_moves = 4 * math.isqrt(topology.nodes)
    while True:
        workers = count_workers(len(table), 0.03 * len(table) * topology.nodes)
        room = topology.nodes + expected_moves * (len(table) // workers) if sparse else 0
        places, counts = np.empty((workers, room), np.int64), np.empty(workers, np.int64)
        inputs = costs, table, *topology.entering, topology.order, topology.rank
        _solve(workers, inputs, (topology.is_grid, sparse), (masks, places, counts, moves))
        if not sparse:
            return torch.from_numpy(masks), torch.from_numpy(moves)
        found += [listed[:count] for listed, count in zip(places, counts, strict=True)]
        table, expected_moves = table[moves[table[:, INDEX]] == _NO_ROOM], 4 * expected_moves
        if not len(table):
            return torch.from_numpy(np.concatenate(found)), torch.from_numpy(moves)


@Kernel
def _solve(worker: int, workers: int, inputs: Arrays, options: tuple[bool, bool], outputs: Arrays) -> None:
    costs, table, starts, tails, slots, order, rank = inputs
    (is_grid, sparse), (masks, places, counts, moves) = options, outputs
    search, arcs = new_search(len(starts) - 1, len(tails)), (starts, tails, slots)
    distance, parent, entry = search[0], search[2], search[3]
    tasks, size, room = tasks_of(worker, workers, len(table)), costs.shape[1], places.shape[1]
    first, listed = tasks.start, 0
    while first < tasks.stop:
        last = end_of_group(table, first, tasks.stop, TARGET)
        row, target, sources = costs[table[first, STORED]], table[first, TARGET], table[first:last, SOURCE]
        touched = 0
        if len(order):
            touched = _sweep(arcs, row, order, rank, target, sources, search)
        elif listed <= room and not (is_grid and row[target] == np.inf):
            touched = settle(arcs, row, is_grid, target, sources, search)[1]

        for trip in range(first, last):
            index, v = table[trip, INDEX], table[trip, SOURCE]
            if listed > room or distance[v] == np.inf:
                moves[index] = _NO_ROOM if listed > room else _UNREACHABLE
                continue
            count = 0
            while v != target or is_grid:
                slot = v if is_grid else np.int64(entry[v])
                if not sparse:
                    masks[index, slot] = 1
                elif listed + count < room:
                    places[worker, listed + count] = index * size + slot
                count += 1
                if v == target:
                    break
                v = np.int64(parent[v])
            listed += count if sparse else 0
            moves[index] = _NO_ROOM if listed > room else count - is_grid
        forget(search, touched)
        first = last
    counts[worker] = min(listed, room)


@helper
def _sweep(
    arcs: Arrays, costs: Array, order: Array, rank: Array, target: int, sources: Array, search: Search
) -> int:
    """The search on an acyclic graph, where costs may be negative. Return how many nodes it touched."""
    (starts, tails, slots), touched = arcs, search[4]
    distance, parent, entry = search[0], search[2], search[3]
    earliest = latest = np.int64(rank[target])
    for source in sources:
        earliest = min(earliest, np.int64(rank[source]))
    distance[target], touched[0], count = 0.0, target, 1
    for place in range(latest, earliest, -1):
        v = order[place]
        if distance[v] == np.inf:
            continue
        for arc in range(np.int64(starts[v + 1]) - 1, np.int64(starts[v]) - 1, -1):
            u, offer = tails[arc], distance[v] + costs[slots[arc]]
            if offer < distance[u]:
                touched[count] = u
                count += distance[u] == np.inf
                distance[u], parent[u], entry[u] = offer, v, slots[arc]
    return count

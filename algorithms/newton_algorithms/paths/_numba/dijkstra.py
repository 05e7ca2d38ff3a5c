"""Dijkstra's algorithm over a batch of costs."""

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, count_workers, inline, tasks_of
from newton_losses._core.simd import Array, Arrays

from .._topology import INVALID, UNREACHABLE, Topology

_EMPTY = np.iinfo(np.int64).max


def dijkstra(costs: Tensor, rows_shape: tuple[int, int], topology: Topology) -> tuple[Tensor, Tensor]:
    """On the host, each problem's cheapest path as a 0/1 mask, and its number of moves or why it has none."""
    rows = as_array(costs).reshape(rows_shape)
    paths, moves = np.empty_like(rows), np.empty(len(rows), np.int64)
    starts, tails, slots, source, target, _, is_grid = topology
    # The search runs against the arcs, so on a grid it pays for the cell that an arc leaves.
    paid = tails if is_grid else slots
    workers = count_workers(len(rows), 0.03 * len(rows) * len(starts))
    _solve(workers, (rows, starts, tails, paid), (source, target, is_grid), (paths, moves))
    return torch.from_numpy(paths.reshape(costs.shape)), torch.from_numpy(moves)


@Kernel
def _solve(worker: int, workers: int, inputs: Arrays, ends: tuple[int, int, bool], outputs: Arrays) -> None:
    (costs, starts, tails, paid), (source, target, is_grid), (paths, moves) = inputs, ends, outputs
    nodes, one = len(starts) - 1, uint64(1)
    distance = np.empty(nodes)
    distance_bits = distance.view(np.int64)  # non-negative floats order as their bits do, and faster
    is_open = np.empty(nodes, np.uint8)
    following, entry = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    candidates = np.empty(len(tails) + 1, np.uint32)
    capacity = 2 * (nodes if is_grid else len(tails)) + 4
    keys, owners = np.empty(capacity, np.int64), np.empty(capacity, np.uint32)
    keys[0] = -1

    for row in tasks_of(worker, workers, len(costs)):
        valid = True
        for slot in range(costs.shape[1]):
            valid &= costs[row, slot] >= 0
            paths[row, slot] = 0
        moves[row] = UNREACHABLE if valid else INVALID
        if not valid or (is_grid and costs[row, target] == np.inf):
            continue
        for node in range(nodes):
            distance[node], is_open[node] = np.inf, 1

        v, size = uint64(target), uint64(0)
        distance[v] = 0.0
        while v != uint64(source):
            if is_grid or is_open[v]:
                is_open[v] = 0
                # Listing the useful arcs first replaces a mispredicted branch per arc by one per node.
                count, arc = uint64(0), uint64(starts[v])
                while arc < starts[v + one]:
                    candidates[count] = arc
                    if is_grid:
                        count += is_open[tails[arc]]
                    else:
                        count += uint64(distance[v] + costs[row, paid[arc]] < distance[tails[arc]])
                    arc += one
                while count:
                    count -= one
                    u, cost_slot = tails[candidates[count]], paid[candidates[count]]
                    is_open[u] = not is_grid  # with costs on cells the first offer is the best
                    offer = distance[v] + costs[row, cost_slot]
                    if offer < distance[u]:
                        distance[u], following[u], entry[u] = offer, v, cost_slot
                        size += one
                        _push(keys, owners, size, distance_bits[u], u)
            if not size:
                break
            v = _pop(keys, owners, size)
            size -= one

        if v == uint64(source):
            moves[row] = 0
            while v != uint64(target):
                paths[row, entry[v]] = 1
                moves[row] += 1
                v = uint64(following[v])
            if is_grid:
                paths[row, target] = 1


@inline
def _push(keys: Array, owners: Array, place: int, key: int, owner: int) -> None:
    """Add to a binary heap that starts at index 1, with sentinels before it and below its leaves."""
    keys[place + place] = keys[place + place + uint64(1)] = _EMPTY
    while key < keys[place >> uint64(1)]:
        parent = place >> uint64(1)
        keys[place], owners[place] = keys[parent], owners[parent]
        place = parent
    keys[place], owners[place] = key, owner


@inline
def _pop(keys: Array, owners: Array, size: int) -> int:
    least, key, owner, place = uint64(owners[1]), keys[size], owners[size], uint64(1)
    while True:
        child = place + place
        child += uint64(keys[child + uint64(1)] < keys[child])
        if keys[child] >= key:
            break
        keys[place], owners[place] = keys[child], owners[child]
        place = child
    keys[place], owners[place] = key, owner
    keys[size] = _EMPTY
    return least

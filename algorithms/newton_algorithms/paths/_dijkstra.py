"""Dijkstra's algorithm over a batch of costs."""

import numba
import numpy as np
from numba import uint64

from .._jit import Kernel, jit
from ._topology import Topology

UNREACHABLE, INVALID = -1, -2

_EMPTY = np.iinfo(np.int64).max


def dijkstra(costs: np.ndarray, topology: Topology) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cheapest path as a 0/1 mask, and its number of moves, or `UNREACHABLE` or `INVALID`."""
    paths = np.empty_like(costs)
    moves = np.empty(len(costs), np.int64)
    starts, tails, slots, source, target, _, is_grid = topology
    # The search runs against the arcs, so on a grid it pays for the cell that an arc leaves.
    paid = tails if is_grid else slots
    work = 0.03 * len(costs) * len(starts)
    _solve_batch(costs, starts, tails, paid, source, target, is_grid, paths, moves, microseconds=work)
    return paths, moves


@Kernel
def _solve_batch(
    costs: np.ndarray,
    starts: np.ndarray,
    tails: np.ndarray,
    paid: np.ndarray,
    source: int,
    target: int,
    is_grid: bool,
    paths: np.ndarray,
    moves: np.ndarray,
) -> None:
    chunks = min(len(costs), 2 + len(costs) // 16 * 2)  # a chunk's rows share their scratch arrays
    for chunk in numba.prange(chunks):
        first, last = np.int64(chunk) * len(costs) // chunks, (np.int64(chunk) + 1) * len(costs) // chunks
        _solve_rows(costs, first, last, starts, tails, paid, source, target, is_grid, paths, moves)


@jit()
def _solve_rows(
    costs: np.ndarray,
    first: int,
    last: int,
    starts: np.ndarray,
    tails: np.ndarray,
    paid: np.ndarray,
    source: int,
    target: int,
    is_grid: bool,
    paths: np.ndarray,
    moves: np.ndarray,
) -> None:
    nodes, one = len(starts) - 1, uint64(1)
    distance = np.empty(nodes)
    distance_bits = distance.view(np.int64)  # non-negative floats order as their bits do, and faster
    is_open = np.empty(nodes, np.uint8)
    following, entry = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    candidates = np.empty(len(tails) + 1, np.uint32)
    capacity = 2 * (nodes if is_grid else len(tails)) + 4
    keys, owners = np.empty(capacity, np.int64), np.empty(capacity, np.uint32)
    keys[0] = -1

    for row in range(first, last):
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


@jit(forceinline=True)
def _push(keys: np.ndarray, owners: np.ndarray, place: int, key: int, owner: int) -> None:
    """Add to a binary heap that starts at index 1, with sentinels before it and below its leaves."""
    keys[place + place] = keys[place + place + uint64(1)] = _EMPTY
    while key < keys[place >> uint64(1)]:
        parent = place >> uint64(1)
        keys[place], owners[place] = keys[parent], owners[parent]
        place = parent
    keys[place], owners[place] = key, owner


@jit(forceinline=True)
def _pop(keys: np.ndarray, owners: np.ndarray, size: int) -> int:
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

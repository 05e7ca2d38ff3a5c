"""Dijkstra's search from one root, which the exact path and the route flow share."""

import numpy as np
from numba import uint64

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array, Arrays

from .._trips import STORED

# By node: its distance, whether it is open, whether it is wanted, and the node and the cost through which it
# was reached. Then the nodes that were touched, and room for the useful arcs and for the heap.
Search = tuple[Array, Array, Array, Array, Array, Array, Array, Array, Array]

_EMPTY = np.iinfo(np.int64).max


@helper
def new_search(nodes: int, arcs: int, is_grid: bool) -> Search:
    offers = (nodes if is_grid else arcs) + 2
    distance, is_open = np.empty(nodes), np.empty(nodes, np.uint8)
    is_wanted = np.empty(nodes, np.uint8)
    for node in range(nodes):
        distance[node], is_open[node], is_wanted[node] = np.inf, 1, 0
    parent, entry = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    touched, candidates = np.empty(nodes + offers, np.uint32), np.empty(arcs + 1, np.uint32)
    keys, owners = np.empty(2 * offers, np.int64), np.empty(2 * offers, np.uint32)
    keys[0] = -1
    return distance, is_open, is_wanted, parent, entry, touched, candidates, keys, owners


@inline
def end_of_group(table: Array, first: int, stop: int, column: int) -> int:
    """The first trip after `first` that has other costs, or another value in this column."""
    last = first + 1
    while last < stop and table[last, STORED] == table[first, STORED]:
        if table[last, column] != table[first, column]:
            break
        last += 1
    return last


@helper
def settle(
    arcs: Arrays, costs: Array, is_grid: bool, root: int, goals: Array, search: Search
) -> tuple[int, int]:
    """Settle nodes until all `goals` are. Return how many were settled, and how many touched.

    The touched nodes are listed in that order. It does not depend on the goals, which only end it.
    """
    starts, neighbours, slots = arcs
    distance, is_open, is_wanted, parent, entry, touched, candidates, keys, owners = search
    distance_bits = distance.view(np.int64)  # non-negative floats order as their bits do, and faster
    one, wanted, settled = uint64(1), 0, 0
    for goal in goals:
        wanted += 1 - is_wanted[goal]
        is_wanted[goal] = 1

    v, size = uint64(root), uint64(0)
    distance[v] = 0.0
    while True:
        if is_grid or is_open[v]:
            is_open[v], touched[uint64(settled)] = 0, v
            settled += 1
            wanted -= is_wanted[v]
            if not wanted:
                break
            # Listing the useful arcs first replaces a mispredicted branch per arc by one per node.
            count, arc, own = uint64(0), uint64(starts[v]), distance[v]
            while arc < starts[v + one]:
                candidates[count] = arc
                if is_grid:
                    count += is_open[neighbours[arc]]
                else:
                    count += uint64(own + costs[slots[arc]] < distance[neighbours[arc]])
                arc += one
            while count:
                count -= one
                u, slot = neighbours[candidates[count]], slots[candidates[count]]
                offer = own + costs[slot]
                if offer < distance[u]:
                    is_open[u] = not is_grid  # with costs on cells the first offer is the best
                    distance[u], parent[u], entry[u] = offer, v, slot
                    size += one
                    _push(keys, owners, size, distance_bits[u], u)
        if not size:
            break
        v = _pop(keys, owners, size)
        size -= one

    for goal in goals:
        is_wanted[goal] = 0
    waiting = np.int64(size)
    for place in range(waiting):
        touched[settled + place] = owners[place + 1]
    return settled, settled + waiting


@inline
def forget(search: Search, count: int) -> None:
    """Undo a search in the time that it took, which on a large graph is less than a pass over the nodes."""
    distance, is_open, touched = search[0], search[1], search[5]
    for place in range(count):
        distance[touched[place]], is_open[touched[place]] = np.inf, 1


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

"""Dijkstra's search from one root, which the exact path and the route flow share."""

import numpy as np
from numba import uint64

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array, Arrays

from .._topology import NODES_IN_CACHE
from .._trips import STORED
from .prefetch import prefetch
from .queues import EMPTY, double_tree, pop, push, set_leaf

# By node: its distance, whether it is wanted, and the node and the arc through which it was reached. Then the
# touched nodes, the useful arcs, the queue's keys and owners, each node's leaf, and the free leaves.
Search = tuple[Array, Array, Array, Array, Array, Array, Array, Array, Array, Array]

_PREFETCH_LAG = 8


@helper
def new_search(nodes: int, arcs: int) -> Search:
    distance, is_wanted = np.empty(nodes), np.empty(nodes, np.uint8)
    for node in range(nodes):
        distance[node], is_wanted[node] = np.inf, 0
    parent, entry, leaf_of = (
        np.empty(nodes, np.uint32),
        np.empty(nodes, np.uint32),
        np.empty(nodes, np.uint32),
    )
    touched, candidates = np.empty(nodes + 1, np.uint32), np.empty(arcs + 1, np.uint32)
    keys, owners = np.empty(4 * nodes + 4, np.int64), np.empty(4 * nodes + 4, np.uint32)
    free = np.empty(2 * nodes + 2, np.uint32)
    return distance, is_wanted, parent, entry, touched, candidates, keys, owners, leaf_of, free


@inline
def load_costs(row: Array, slots: Array, is_grid: bool, costs: Array) -> None:
    """Copy a problem's costs in the order in which `settle` reads them: by cell, or else by arc."""
    if is_grid:
        for cell in range(len(row)):
            costs[cell] = row[cell]
    else:
        for arc in range(len(slots)):
            costs[arc] = row[slots[arc]]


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
    is_wanted, wanted = search[1], 0
    for goal in goals:
        wanted += 1 - is_wanted[goal]
        is_wanted[goal] = 1
    search[0][root] = 0.0
    if is_grid:
        counts = _settle_cells(arcs, costs, root, wanted, search)
    else:
        counts = _settle_nodes(arcs, costs, root, wanted, search)
    for goal in goals:
        is_wanted[goal] = 0
    return counts


@inline
def forget(distance: Array, touched: Array, count: int) -> None:
    """Undo a search in the time that it took, which on a large graph is less than a pass over the nodes."""
    for place in range(count):
        distance[touched[place]] = np.inf


@helper
def _settle_cells(arcs: Arrays, costs: Array, root: int, wanted: int, search: Search) -> tuple[int, int]:
    """With costs on cells, a cell's first offer is its best."""
    (starts, neighbours, _), (distance, is_wanted, parent, _, touched, candidates, keys, owners) = (
        arcs,
        search[:8],
    )
    distance_bits, one = distance.view(np.int64), uint64(1)
    v, size, settled, keys[0] = uint64(root), uint64(0), 0, -1
    while True:
        touched[uint64(settled)] = v
        settled, wanted = settled + 1, wanted - is_wanted[v]
        if not wanted:
            break
        # Listing the useful arcs first replaces a mispredicted branch per arc by one per node.
        count, arc, own = uint64(0), uint64(starts[v]), distance[v]
        while arc < starts[v + one]:
            candidates[count] = neighbours[arc]
            count += uint64(distance[neighbours[arc]] == np.inf)
            arc += one
        while count:
            count -= one
            u = candidates[count]
            if own + costs[u] < np.inf:
                distance[u], parent[u] = own + costs[u], v
                size += one
                push(keys, owners, size, distance_bits[u], u)
        if not size:
            break
        v = pop(keys, owners, size)
        size -= one
    waiting = int(np.int64(size))
    for place in range(waiting):
        touched[settled + place] = owners[place + 1]
    return settled, settled + waiting


@inline
def _outer_arcs(start: int, stop: int) -> tuple[int, int]:
    """A node's first and last arc, or any other arc if it has none."""
    last = max(uint64(stop), uint64(1)) - uint64(1)
    return min(uint64(start), last), last


@helper
def _settle_nodes(arcs: Arrays, costs: Array, root: int, wanted: int, search: Search) -> tuple[int, int]:
    """A waiting node holds a leaf of the tree. The first `spare` entries of `free` are the other leaves."""
    starts, neighbours, _ = arcs
    distance, is_wanted, parent, entry, touched, candidates, keys, owners, leaf_of, free = search
    distance_bits, one = distance.view(np.int64), uint64(1)
    leaves, spare, settled = one, uint64(0), 0
    recent, turn = np.zeros(_PREFETCH_LAG, np.uint32), uint64(0)
    is_large = len(distance) > NODES_IN_CACHE
    keys[1], owners[1], leaf_of[root] = 0, root, 0
    while keys[1] != EMPTY:
        v = uint64(owners[1])
        touched[uint64(settled)] = v
        settled, wanted = settled + 1, wanted - is_wanted[v]
        # The first new node takes over v's leaf, which spares an update of the tree.
        vacated = free[spare] = leaf_of[v]
        spare += one
        if not wanted:
            keys[leaves + vacated] = EMPTY
            break
        count, arc, own = uint64(0), uint64(starts[v]), distance[v]
        while arc < starts[v + one]:
            candidates[count] = arc
            count += uint64(own + costs[arc] < distance[neighbours[arc]])
            arc += one
        is_taken = False
        while count:
            count -= one
            arc = uint64(candidates[count])
            u = neighbours[arc]
            if not own + costs[arc] < distance[u]:  # a parallel arc was cheaper
                continue
            is_new = distance[u] == np.inf
            if is_new:
                if not spare:
                    double_tree(keys, owners, np.int64(leaves))
                    while spare < leaves:
                        free[spare] = leaves + spare
                        spare += one
                    leaves += leaves
                spare -= one
                leaf_of[u], is_taken = free[spare], True
            if is_new and is_large:
                # Fetch u's arcs, and what lies at the far ends of an earlier node's, which have now arrived.
                earlier, recent[turn], turn = recent[turn], u, (turn + one) % uint64(_PREFETCH_LAG)
                for outer in _outer_arcs(starts[u], starts[u + one]):
                    prefetch(neighbours, outer)
                    prefetch(costs, outer)
                for outer in _outer_arcs(starts[earlier], starts[earlier + one]):
                    prefetch(distance, neighbours[outer])
                    prefetch(starts, neighbours[outer])
            distance[u], parent[u], entry[u] = own + costs[arc], v, arc
            set_leaf(keys, owners, leaves + leaf_of[u], distance_bits[u], u)
        if not is_taken:
            set_leaf(keys, owners, leaves + vacated, EMPTY, v)
    count = uint64(settled)
    for place in range(leaves, leaves + leaves):
        touched[count] = owners[place]
        count += uint64(keys[place] != EMPTY)
    return settled, int(np.int64(count))

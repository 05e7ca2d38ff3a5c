"""The passes of route flow over the arcs that are kept for one source.

A node is known here by its place in the order. `heads` counts the nodes from which kept arcs lead to a
target, without the source. They are listed from the last to the first.
"""

import numpy as np

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array, Arrays

from .._topology import NODES_IN_CACHE
from .prefetch import prefetch

# By place: whether it leads to a target. By head: its place and its first arc. By arc: the place of its tail,
# its slot in the costs, and the probability that flow at its head came through it.
Routes = tuple[Array, Array, Array, Array, Array, Array]

# Multiplicities spare a logarithm per node. They move into the level before they can overflow.
_LARGEST_MULTIPLICITY = 1e30
_UNDERFLOW = 746.0


@helper
def new_routes(nodes: int, arcs: int) -> Routes:
    places, firsts = np.empty(nodes, np.uint32), np.empty(nodes + 1, np.uint32)
    tails, slots = np.empty(arcs + 1, np.uint32), np.empty(arcs + 1, np.uint32)
    return np.zeros(nodes, np.uint8), places, firsts, tails, slots, np.empty(arcs)


@helper
def keep_arcs(
    entering: Arrays, order: Array, rank: Array, source: int, targets: Array, routes: Routes
) -> int:
    """List the forward arcs from which a target can be reached, and return the number of their heads."""
    (starts, neighbours, all_slots), (is_needed, places, firsts, tails, slots, _) = entering, routes
    origin = latest = np.int64(rank[source])
    for target in targets:
        if origin < rank[target] < len(rank):
            is_needed[rank[target]], latest = 1, max(latest, np.int64(rank[target]))
    heads, count = 0, np.uint64(0)
    for step in range(latest - origin):
        place = np.uint64(latest - step)
        if not is_needed[place]:
            continue
        places[np.uint64(heads)], firsts[np.uint64(heads)], v = place, count, order[place]
        heads += 1
        for arc in range(starts[v], starts[v + np.uint32(1)]):
            u = neighbours[arc]
            tail = np.uint64(rank[u])
            is_kept = (np.uint64(origin) <= tail) & (tail < place)  # a branch on it would be mispredicted
            tails[count], slots[count] = tail, all_slots[arc]
            is_needed[max(min(tail, place), np.uint64(origin))] = 1
            count += np.uint64(is_kept)
            if len(rank) > NODES_IN_CACHE:
                prefetch(neighbours, starts[u])
                prefetch(all_slots, starts[u])
        is_needed[place] = 0
    is_needed[origin], firsts[heads] = 0, count
    return heads


@helper
def weigh_arcs(
    routes: Routes, heads: int, costs: Array, temperature: float, level: Array, multiplicity: Array
) -> None:
    """From the source on, find each node's V and the probabilities of its arcs."""
    _, places, firsts, tails, slots, probability = routes
    sharpness = 1 / temperature
    for a in range(firsts[heads]):  # a loop of its own lets the scattered loads overlap
        probability[a] = costs[slots[a]]
    for head in range(heads - 1, -1, -1):
        arcs, least, total = range(firsts[head], firsts[head + 1]), np.inf, 0.0
        if len(arcs) == 1:  # most nodes of a road network
            a, v = firsts[head], places[head]
            level[v], multiplicity[v] = level[tails[a]] + probability[a], multiplicity[tails[a]]
            probability[a] = 1.0
            continue
        for a in arcs:
            probability[a] = offer = level[tails[a]] + probability[a]
            least = min(least, offer)
        for a in arcs:
            gap = (probability[a] - least) * sharpness  # NaN where every offer is infinite
            weight = 1.0 if gap == 0 else np.exp(-gap) if gap < _UNDERFLOW else 0.0
            probability[a] = weight = weight * multiplicity[tails[a]]
            total += weight
        if total > 0:
            for a in arcs:
                probability[a] /= total
        if total > _LARGEST_MULTIPLICITY:
            least, total = least - temperature * np.log(total), 1.0
        level[places[head]], multiplicity[places[head]] = least, total


@helper
def carry_flow(routes: Routes, heads: int, mass: Array, negligible: float, flows: Array) -> None:
    """Walk the mass back from the targets to the source, and add what crosses each arc to `flows`."""
    _, places, firsts, tails, slots, probability = routes
    for head in range(heads):
        own, mass[places[head], 0] = mass[places[head], 0], 0.0
        if abs(own) < negligible:
            continue
        for a in range(firsts[head], firsts[head + 1]):
            flow = own * probability[a]
            mass[tails[a], 0] += flow
            flows[slots[a]] += 0.0 if abs(flow) < negligible else flow


@inline
def _offer_slope(slopes: Array, directions: Array, tail: int, slot: int, k: int) -> float:
    return slopes[tail, k] + directions[slot, k] if k < directions.shape[1] else 0.0


@helper
def find_slopes(routes: Routes, heads: int, directions: Array, temperature: float, slopes: Array) -> None:
    """V's derivatives at each node: along the first direction, along the second, and along both."""
    _, places, firsts, tails, slots, probability = routes
    for head in range(heads - 1, -1, -1):
        arcs, first, second, both = range(firsts[head], firsts[head + 1]), 0.0, 0.0, 0.0
        for a in arcs:
            first += probability[a] * _offer_slope(slopes, directions, tails[a], slots[a], 0)
            second += probability[a] * _offer_slope(slopes, directions, tails[a], slots[a], 1)
        if directions.shape[1] == 2:
            for a in arcs:
                x = _offer_slope(slopes, directions, tails[a], slots[a], 0) - first
                y = _offer_slope(slopes, directions, tails[a], slots[a], 1) - second
                both += probability[a] * (slopes[tails[a], 2] - x * y / temperature)
        v = places[head]
        slopes[v, 0], slopes[v, 1], slopes[v, 2] = first, second, both


@helper
def carry_slopes(
    routes: Routes,
    heads: int,
    directions: Array,
    temperature: float,
    slopes: Array,
    mass: Array,
    negligible: float,
    results: Array,
) -> None:
    """`carry_flow` by the product rule. It adds the derivative along all the directions to `results`."""
    _, places, firsts, tails, slots, probability = routes
    sharpness, is_second = 1 / temperature, directions.shape[1] == 2
    for head in range(heads):
        v = places[head]
        own, first, second, both = mass[v, 0], mass[v, 1], mass[v, 2], mass[v, 3]
        mass[v, 0] = mass[v, 1] = mass[v, 2] = mass[v, 3] = 0.0
        if own == 0 and first == 0 and second == 0 and both == 0:
            continue
        for a in range(firsts[head], firsts[head + 1]):
            u, p = tails[a], probability[a]
            # The derivatives of log p.
            x = sharpness * (slopes[v, 0] - _offer_slope(slopes, directions, u, slots[a], 0))
            result = p * (first + x * own)
            mass[u, 0] += p * own
            mass[u, 1] += result
            if is_second:
                y = sharpness * (slopes[v, 1] - _offer_slope(slopes, directions, u, slots[a], 1))
                xy = sharpness * (slopes[v, 2] - slopes[u, 2])
                result = p * (both + x * second + y * first + (x * y + xy) * own)
                mass[u, 2] += p * (second + y * own)
                mass[u, 3] += result
            results[slots[a]] += 0.0 if abs(result) < negligible else result

"""The fused sweeps of relaxed Bellman-Ford over one block of problems, and their adjoints.

Arrays hold lanes, and a history keeps step t in its row t modulo the number of rows. The prefix `d_` marks
a derivative of ⟨cotangent, result⟩.
"""

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array, Vector, Vectors
from newton_losses._core.simd.dual import decay
from newton_losses._core.simd.lanes import constant, is_zero, where, zeros

from .._bellman_ford.definition import FAR, HALT

Graph = tuple[Array, Array, Array, int, int, int]  # starts, tails, slots, source, target, the source's slot
Loop = tuple[float, bool]  # β, and whether the walk back halts softly

_NEGLIGIBLE = 1e-20  # mass below this is dropped before it becomes subnormal


@inline
def _soft_minimum(arcs: tuple, v: int, distance: Vectors, beta: Vector, far: Vector) -> tuple[Vector, Vector]:
    """Fill in the offers and raw weights of the arcs into v. Return 1/Σ weight and the mean offer."""
    starts, tails, slots, cost, offer, weight = arcs
    least, zero = far, constant(cost, 0.0)
    for a in range(starts[v], starts[v + 1]):
        offer[a] = x = distance[tails[a]] + cost[slots[a]]
        least = where(x < least, x, least)
    if is_zero(far - least):
        return zero, far
    total = excess = zero
    for a in range(starts[v], starts[v + 1]):
        gap = offer[a] - least
        weight[a] = w = decay(beta * gap)
        total += w
        excess += w * gap
    scale = where(least < far, constant(cost, 1.0) / total, zero)
    return scale, least + excess * scale


@helper
def relax(graph: Graph, cost: Vectors, sharpness: float, steps: int, history: Vectors) -> Vectors:
    """Sweep the distances `steps` times, and return the last sweep's π."""
    starts, tails, slots, source = graph[:4]
    zero, beta, far = constant(cost, 0.0), constant(cost, sharpness), constant(cost, FAR)
    nodes, after, weight = history.shape[1], history[0], zeros(len(tails), zero)
    arcs = starts, tails, slots, cost, zeros(len(tails), zero), weight
    for v in range(nodes):
        after[v] = zero if v == source else far
    for t in range(1, steps + 1):
        before, after = after, history[t % len(history)]
        after[source] = zero
        for v in range(nodes):
            if v != source:
                scale, after[v] = _soft_minimum(arcs, v, before, beta, far)
                if t == steps:
                    for a in range(starts[v], starts[v + 1]):
                        weight[a] = weight[a] * scale
    return weight


@helper
def relax_adjoint(
    graph: Graph, cost: Vectors, sharpness: float, history: Vectors, weight: Vectors, d_weight: Vectors
) -> Vectors:
    """Carry `d_weight` back through the sweeps to the costs. Overwrites `weight`."""
    (starts, tails, slots, source), nodes = graph[:4], history.shape[1]
    zero, beta, far = constant(cost, 0.0), constant(cost, sharpness), constant(cost, FAR)
    offer, d_before, d_after = zeros(len(tails), zero), zeros(nodes, zero), zeros(nodes, zero)
    arcs, d_cost = (starts, tails, slots, cost, offer, weight), zeros(len(cost), zero)

    for v in range(nodes):
        d_mean = zero
        for a in range(starts[v], starts[v + 1]):
            d_mean += weight[a] * d_weight[a]
        for a in range(starts[v], starts[v + 1]):
            d_offer = beta * (weight[a] * (d_mean - d_weight[a]))
            d_before[tails[a]] += d_offer
            d_cost[slots[a]] += d_offer

    for t in range(len(history) - 3, -1, -1):
        before, d_before, d_after = history[t], d_after, d_before
        for v in range(nodes):
            d_mean, d_after[v] = d_after[v], zero
            if v == source or is_zero(d_mean):
                continue
            scale, mean = _soft_minimum(arcs, v, before, beta, far)
            d_mean = d_mean * scale
            for a in range(starts[v], starts[v + 1]):
                d_offer = d_mean * (weight[a] - beta * (weight[a] * (offer[a] - mean)))
                d_before[tails[a]] += d_offer
                d_cost[slots[a]] += d_offer
    return d_cost


@inline
def _state(history: Vectors, t: int, nodes: int, size: int) -> tuple[Vectors, ...]:
    """Step t's p per node, 1 − Y per slot, the flow through each slot that led here, and R."""
    row = history[t % len(history)]
    return row, row[nodes:], row[nodes + size :], row[nodes + 2 * size :]


@helper
def trace(graph: Graph, weight: Vectors, loop: Loop, steps: int, history: Vectors, result: Vectors) -> int:
    """Send a unit of mass back from the target, fill `result`, and return how many steps mattered."""
    (starts, tails, slots, source, target, source_slot), (sharpness, is_while) = graph, loop
    nodes, size = len(starts) - 1, len(result)
    zero, one, beta = constant(weight, 0.0), constant(weight, 1.0), constant(weight, sharpness)

    mass, unvisited, flow, running = _state(history, 0, nodes, size)
    for v in range(nodes):
        mass[v] = one if v == target else zero
    for slot in range(size):
        unvisited[slot], result[slot] = one, zero
    running[0] = one / (one + decay(beta)) if is_while else one

    for t in range(1, steps + 1):
        last_mass, last_unvisited, last_running = mass, unvisited, running[0]
        mass, unvisited, flow, running = _state(history, t, nodes, size)
        for v in range(nodes):
            mass[v] = zero
        for slot in range(size):
            flow[slot] = zero
        flow[source_slot], absorbed = last_mass[source], True
        for v in range(nodes):
            last_mass[v] = p = where(last_mass[v] < constant(weight, _NEGLIGIBLE), zero, last_mass[v])
            if v != source and not is_zero(p):
                absorbed = False
                for a in range(starts[v], starts[v + 1]):
                    moved = p * weight[a]
                    mass[tails[a]] += moved
                    flow[slots[a]] += moved
        for slot in range(size):
            newly = flow[slot] * last_unvisited[slot]
            result[slot] += last_running * newly
            unvisited[slot] = last_unvisited[slot] - newly
        running[0] = last_running
        if is_while:
            still = last_running / (one + decay(beta * unvisited[source_slot]))
            running[0] = where(constant(weight, HALT) < still, still, zero)
        if absorbed or is_zero(running[0]):
            return t
    return steps


@helper
def trace_adjoint(graph: Graph, weight: Vectors, loop: Loop, history: Vectors, cotangent: Vectors) -> Vectors:
    """Carry `cotangent` back through the whole `history` of `trace` to the weights."""
    (starts, tails, slots, source, _, source_slot), (sharpness, is_while) = graph, loop
    nodes, size = len(starts) - 1, len(cotangent)
    zero, one, beta = constant(weight, 0.0), constant(weight, 1.0), constant(weight, sharpness)
    d_mass, d_last_mass, d_weight = zeros(nodes, zero), zeros(nodes, zero), zeros(len(tails), zero)
    d_unvisited, d_flow, d_running = zeros(size, zero), zeros(size, zero), zero

    for t in range(len(history) - 1, 0, -1):
        last_mass, last_unvisited, _, last_running = _state(history, t - 1, nodes, size)
        _, unvisited, flow, running = _state(history, t, nodes, size)
        if is_while:
            go_on = one / (one + decay(beta * unvisited[source_slot]))
            d_unvisited[source_slot] += d_running * running[0] * beta * (one - go_on)
            d_running = d_running * where(zero < running[0], go_on, zero)
        for slot in range(size):
            d_running += cotangent[slot] * flow[slot] * last_unvisited[slot]
            d_newly = last_running[0] * cotangent[slot] - d_unvisited[slot]
            d_flow[slot] = d_newly * last_unvisited[slot]
            d_unvisited[slot] += d_newly * flow[slot]
        for v in range(nodes):
            p, d_p = last_mass[v], zero
            if v != source and not is_zero(p):
                for a in range(starts[v], starts[v + 1]):
                    d_moved = d_flow[slots[a]] + d_mass[tails[a]]
                    d_weight[a] += p * d_moved
                    d_p += weight[a] * d_moved
            d_last_mass[v] = d_p
        d_last_mass[source] = d_flow[source_slot]
        d_mass, d_last_mass = d_last_mass, d_mass
    return d_weight

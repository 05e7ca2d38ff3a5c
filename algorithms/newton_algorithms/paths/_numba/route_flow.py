"""Route flow on the host, in float64. Trips with the same costs and source share the first passes."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, count_workers, tasks_of
from newton_losses._core.simd import Arrays

from .._trips import INDEX, ROW, SOURCE, STORED, TARGET, Trips
from .flow_passes import carry_flow, carry_slopes, find_slopes, keep_arcs, new_routes, weigh_arcs
from .search import end_of_group, forget, load_costs, new_search, settle

# Whether it is a grid, the temperature, and the size below which a flow would be subnormal in the result.
Options = tuple[bool, float, float]

_UNSETTLED = np.iinfo(np.uint32).max


def route_flow(
    trips: Trips, temperature: float, weights: Tensor | None, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """`definition.derivatives` for up to two directions. The value of an unreachable target is infinite."""
    values, gradient = _launch(trips, temperature, weights, directions, np.empty((0, 0), np.int64))
    return torch.from_numpy(values), torch.from_numpy(gradient)


def node_ranks(trips: Trips) -> Tensor:
    """(trips, nodes): the order whose forward arcs are kept. Nodes that the search never settled tie last."""
    ranks = np.empty((len(trips.table), trips.topology.nodes), np.int64)
    _launch(trips, 1.0, None, torch.empty(0, 0, 0), ranks)
    return torch.from_numpy(ranks)


def _launch(
    trips: Trips, temperature: float, weights: Tensor | None, directions: Tensor, ranks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    topology, table = trips.topology, trips.grouped_by(SOURCE)
    costs, along = (x.astype(np.float64, copy=False) for x in (trips.costs, as_array(directions)))
    scales = np.empty(0) if weights is None else as_array(weights).astype(np.float64)
    workers, rows = count_workers(len(table), 0.05 * len(table) * topology.nodes), len(directions)
    # Where trips add into the same row, each worker has its own copy.
    copies = workers if rows < len(table) else 1
    gradients = np.zeros((copies, 0 if weights is None else rows, costs.shape[1]))
    values = np.empty(len(table))
    inputs = costs, table, scales, along, *topology.entering, *topology.leaving, topology.order, topology.rank
    options = topology.is_grid, temperature, float(np.finfo(trips.costs.dtype).tiny)
    _solve(workers, inputs, options, (values, gradients, ranks))
    return values, gradients[0] if copies == 1 else gradients.sum(0)


@Kernel
def _solve(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (costs, table, weights, directions), entering, leaving = inputs[:4], inputs[4:7], inputs[7:10]
    (is_grid, temperature, negligible), (values, gradients, ranks) = options, outputs
    nodes, arcs, count = len(entering[0]) - 1, len(entering[1]), directions.shape[2]
    search, routes = new_search(nodes, arcs), new_routes(nodes, arcs)
    # By place in the order: V as `level` − τ log `multiplicity`, its derivatives, and the flow with its own.
    level, multiplicity, slopes = np.empty(nodes), np.empty(nodes), np.empty((nodes if count else 0, 3))
    mass = np.zeros((nodes, 4 if count else 1))
    is_acyclic, order, rank = len(inputs[10]) > 0, inputs[10], inputs[11]
    if not is_acyclic:
        order, rank = search[4], np.empty(nodes, np.uint32)
        for node in range(nodes):
            rank[node] = _UNSETTLED

    tasks = tasks_of(worker, workers, len(table))
    first, loaded, loaded_row = tasks.start, np.empty(max(nodes, arcs)), -1
    while first < tasks.stop:
        last = end_of_group(table, first, tasks.stop, SOURCE)
        row, source, targets = costs[table[first, STORED]], table[first, SOURCE], table[first:last, TARGET]
        settled = touched = 0
        if not is_acyclic:
            if table[first, STORED] != loaded_row:
                loaded_row = table[first, STORED]
                load_costs(row, leaving[2], is_grid, loaded)
            settled, touched = settle(leaving, loaded, is_grid, source, targets, search)
            for place in range(settled):
                rank[order[place]] = place
        heads = keep_arcs(entering, order, rank, source, targets, routes)
        origin = rank[source]
        level[origin], multiplicity[origin] = row[source] if is_grid else 0.0, 1.0
        weigh_arcs(routes, heads, row, temperature, level, multiplicity)

        while first < last:  # trips that also share a row of the result share the remaining passes
            stop, own = end_of_group(table, first, last, ROW), table[first, ROW]
            if count:
                for k in range(3):
                    slopes[origin, k] = directions[own, source, k] if is_grid and k < count else 0.0
                find_slopes(routes, heads, directions[own], temperature, slopes)
            for trip in range(first, stop):
                index, end = table[trip, INDEX], rank[table[trip, TARGET]]
                if end == _UNSETTLED or end < origin or level[end] == np.inf:
                    values[index] = np.inf
                    continue
                if count:
                    values[index] = slopes[end, 2 * count - 2]
                else:
                    values[index] = level[end] - temperature * np.log(multiplicity[end])
                if len(weights):
                    mass[end, 0] += weights[index]
                if len(ranks):
                    for node in range(nodes):
                        ranks[index, node] = rank[node]
            if len(weights):
                gradient = gradients[worker % len(gradients), own]
                if count:
                    carry_slopes(
                        routes, heads, directions[own], temperature, slopes, mass, negligible, gradient
                    )
                else:
                    carry_flow(routes, heads, mass, negligible, gradient)
                    if is_grid:
                        gradient[source] += mass[origin, 0]
                for k in range(mass.shape[1]):
                    mass[origin, k] = 0.0
            first = stop

        for place in range(settled):
            rank[order[place]] = _UNSETTLED
        forget(search[0], search[4], touched)

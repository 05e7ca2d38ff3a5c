"""Pairs each problem of a batch with its costs and its ends, and checks both."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..smoothing._perturbed import NegativeCostError
from ._topology import Topology, graph_topology, grid_topology

# The columns of `Trips.table`. STORED indexes `Trips.costs`. ROW counts the rows that the costs' shape has,
# which are more if the tensor was expanded. INDEX counts the problems.
STORED, SOURCE, TARGET, ROW, INDEX = range(5)


class Trips(NamedTuple):
    """A batch of problems, each a row of `table`.

    Attributes:
        costs: On the host, (stored rows, costs per problem). A row that several trips share is stored once.
        batch: The shape to which the costs' batch axes and the ends broadcast.
    """

    topology: Topology
    costs: np.ndarray
    table: np.ndarray
    batch: tuple[int, ...]

    def grouped_by(self, end: int) -> np.ndarray:
        """The table, with the trips that share their costs and this end next to each other."""
        if len(self.costs) >= len(self.table):
            return self.table
        return self.table[np.lexsort(self.table[:, (ROW, end, STORED)].T)]

    def unreachable(self, index: int, within: str = "") -> ValueError:
        where = f" in costs{_place(index, self.batch)}" if self.batch else ""
        if self.batch and (self.table[:, SOURCE : TARGET + 1] != self.table[0, SOURCE : TARGET + 1]).any():
            where = f" in problem {_place(index, self.batch)}"
        return ValueError(
            f"the target is unreachable{where}: no path{within} leads there, or infinite costs block each one"
        )


def problem_axes(arcs: Tensor | None) -> int:
    return 2 if arcs is None else 1


def batch_shape(costs: Tensor, ends: Tensor | None, arcs: Tensor | None) -> tuple[int, ...]:
    """`ends`, if given, has as many batch axes as the costs."""
    own = tuple(costs.shape)[: -problem_axes(arcs)]
    return own if ends is None else tuple(b if a == 1 else a for a, b in zip(own, ends.shape, strict=False))


def join_ends(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Along their last axis. The others broadcast."""
    ends = (sources, targets) if sources.shape == targets.shape else np.broadcast_arrays(sources, targets)
    return np.concatenate(ends, -1)


def plan_trips(costs: Tensor, ends: Tensor | None, arcs: Tensor | None, numbers: list[int]) -> Trips:
    dims, shape, stored = problem_axes(arcs), tuple(costs.shape), costs
    topology = grid_topology(*shape[-2:], numbers[0]) if arcs is None else graph_topology(arcs, numbers)
    if not costs.is_contiguous() and 0 in (strides := costs.stride()[:-dims]):
        stored = costs[tuple(slice(None) if stride else slice(1) for stride in strides)]
    rows = np.ascontiguousarray(stored.numpy(force=True))
    # `argmin` stops at a NaN, and starts sooner than `min`.
    if rows.size and not (
        (least := rows.item(rows.argmin())) >= 0 or (topology.is_acyclic and least > -math.inf)
    ):
        raise _invalid_costs(rows, topology)

    if ends is None:
        batch = shape[:-dims]
        table, flat_shape = _layout(rows.shape, shape, batch, numbers[-2], numbers[-1])
    else:
        batch, given = batch_shape(costs, ends, arcs), ends.numpy(force=True)
        table, flat_shape = _layout(rows.shape, shape, batch, 0, 0)
        table, pairs = table.copy(), _cell_numbers(given, *shape[-2:]) if arcs is None else given
        table.reshape(*batch, 5)[..., SOURCE : TARGET + 1] = pairs
    return Trips(topology, rows.reshape(flat_shape), table, batch)


@lru_cache(maxsize=8)
def _layout(
    stored: tuple[int, ...], shape: tuple[int, ...], batch: tuple[int, ...], source: int, target: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """The table of trips with the same ends, and the shape of `Trips.costs`.

    They are kept, since making them takes as long as solving a small batch.
    """
    table, axes = np.empty((*batch, 5), np.int64), len(batch)
    table[..., SOURCE : TARGET + 1] = source, target
    for column, own in ((STORED, stored[:axes]), (ROW, shape[:axes]), (INDEX, batch)):
        table[..., column] = np.arange(math.prod(own)).reshape(own)
    return table.reshape(-1, 5), (math.prod(stored[:axes]), math.prod(stored[axes:]))


def outside_grid(name: str, cell: tuple[int, ...], height: int, width: int) -> ValueError:
    return ValueError(f"{name} {cell} lies outside the {height}×{width} grid")


def _cell_numbers(ends: np.ndarray, height: int, width: int) -> np.ndarray:
    """From (..., 4) rows and columns to (..., 2) nodes."""
    sides = np.array((height, width, height, width))
    if np.count_nonzero(outside := np.maximum(ends, ~ends) >= sides):  # ~x is −x − 1
        *index, axis = np.argwhere(outside)[0].tolist()
        name, first = f"{('source', 'target')[axis // 2]}{index}", axis - axis % 2
        raise outside_grid(name, tuple(ends[tuple(index)][first : first + 2].tolist()), height, width)
    cells = ends % sides
    return cells[..., ::2] * width + cells[..., 1::2]


def _place(index: int, shape: tuple[int, ...]) -> list[int]:
    return [int(coordinate) for coordinate in np.unravel_index(index, shape)]


def _invalid_costs(costs: np.ndarray, topology: Topology) -> ValueError:
    first = int((costs > -math.inf if topology.is_acyclic else costs >= 0).argmin())
    name, value = f"costs{_place(first, costs.shape)}", float(costs.flat[first])
    if math.isnan(value):
        return ValueError(f"{name} is NaN; use an infinite cost for a wall")
    if topology.is_acyclic:
        return ValueError(f"{name} is −∞; negative costs must be finite")
    return NegativeCostError(
        f"{name} is negative ({value:g}), which only a directed graph without cycles allows; pass a "
        "network's outputs through softplus, or clamp them at 0"
    )

"""What both solvers ask of their costs, and the errors when they do not get it."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import promote

from ..smoothing._perturbation import NegativeCostError, admit_costs
from ._graph import Graph
from ._grid import Grid
from ._topology import Topology

_DEFAULT_GRID = Grid()


def prepare(
    costs: Tensor, graph: Graph | Grid | None
) -> tuple[Tensor, torch.dtype, Tensor | None, list[int]]:
    """The costs to compute with, the result's dtype, and the graph as an operator's operands."""
    if graph is None:
        graph = _DEFAULT_GRID
    elif not isinstance(graph, Graph | Grid):
        raise TypeError(
            f"graph must be a newton_algorithms Graph or Grid; got {type(graph).__module__}."
            f"{type(graph).__name__}. Convert it with Graph.from_networkx or Graph.from_scipy."
        )
    costs, dtype = promote("costs", costs)
    arcs, numbers = graph._operands(costs)
    return admit_costs(costs, graph.dims, nonnegative=True), dtype, arcs, numbers


def batch_shape(costs: Tensor, topology: Topology) -> torch.Size:
    return costs.shape[: -2 if topology.is_grid else -1]


def rows_shape(costs: Tensor, topology: Topology) -> tuple[int, int]:
    """(problems, costs per problem). Reshaping with -1 would fail on an empty batch."""
    batch = batch_shape(costs, topology)
    return math.prod(batch), math.prod(costs.shape[len(batch) :])


def invalid_costs(costs: Tensor) -> ValueError:
    index = (~(costs >= 0)).nonzero()[0].tolist()
    value = costs[tuple(index)].item()
    if math.isnan(value):
        return ValueError(f"costs{index} is NaN; use an infinite cost for a wall")
    return NegativeCostError(
        f"costs{index} is negative ({value:g}); pass a network's outputs through softplus or abs"
    )


def unreachable_target(batch: torch.Size, row: int, within: str = "") -> ValueError:
    where = f" in costs{[int(index) for index in np.unravel_index(row, batch)]}" if batch else ""
    return ValueError(f"the target is unreachable{where}: infinite costs block every path{within}")

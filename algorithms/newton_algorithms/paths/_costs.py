"""What every path function asks of its costs and its graph."""

import torch
from torch import Tensor

from newton_losses._core.arguments import promote

from ..smoothing._perturbed import admit_costs
from ._graph import Graph
from ._grid import Grid
from ._topology import Operands
from ._trips import batch_shape, problem_axes

_DEFAULT_GRID, _GRAPH_TYPES = Grid(), (Graph, Grid)


def check_graph(graph: Graph | Grid | None) -> Graph | Grid:
    if graph is None:
        return _DEFAULT_GRID
    if not isinstance(graph, _GRAPH_TYPES):
        raise TypeError(
            f"graph must be a newton_algorithms Graph or Grid; got {type(graph).__module__}."
            f"{type(graph).__name__}. Convert it with Graph.from_networkx or Graph.from_scipy."
        )
    return graph


def prepare(costs: Tensor, graph: Graph | Grid | None) -> tuple[Tensor, torch.dtype, Operands]:
    """The costs to compute with, the result's dtype, and the operands. Costs and ends get the same axes."""
    graph = check_graph(graph)
    costs = admit_costs(costs, graph.dims, nonnegative=not graph.is_acyclic, minimises=True)
    costs, dtype = promote("costs", costs)
    ends, arcs, numbers = operands = graph._operands(costs)
    if ends is None:
        return costs, dtype, operands
    own, theirs = tuple(costs.shape)[: -graph.dims], tuple(ends.shape)[:-1]
    if own == theirs:
        return costs, dtype, operands
    if any(a != b and 1 not in (a, b) for a, b in zip(own[::-1], theirs[::-1], strict=False)):
        raise ValueError(f"the costs' batch axes {own} do not broadcast against those of the ends, {theirs}")
    extra = len(theirs) - len(own)
    return costs[(None,) * extra], dtype, Operands(ends[(None,) * -extra], arcs, numbers)


def result_shape(costs: Tensor, ends: Tensor | None, arcs: Tensor | None) -> tuple[int, ...]:
    """The shape of the paths of prepared costs."""
    return (*batch_shape(costs, ends, arcs), *costs.shape[-problem_axes(arcs) :])

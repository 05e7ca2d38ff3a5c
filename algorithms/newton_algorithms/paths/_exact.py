"""Exact shortest paths."""

from torch import Tensor

from newton_losses._core.operators import define_operator
from newton_losses._core.torch_private import is_concrete

from .._backends import kernels
from ._costs import batch_shape, invalid_costs, prepare, rows_shape, unreachable_target
from ._graph import Graph
from ._grid import Grid
from ._topology import INVALID, Topology, topology_of


def shortest_path(costs: Tensor, graph: Graph | Grid | None = None) -> Tensor:
    """The cheapest path of each problem, by Dijkstra's algorithm in float64.

    The solver runs on the host: costs on another device make one round trip per call.

    Args:
        costs: Non-negative, of shape (..., height, width) on a grid and (..., edges) on a `Graph`.
            An infinite cost is a wall.
        graph: By default a grid with 8 neighbours, crossed from top left to bottom right.

    Returns:
        A 0/1 mask shaped like `costs`. It has no gradient: see `soft_shortest_path`, `smoothed`,
            `FenchelYoungLoss`, `blackbox` and `imle`. The path's cost is the sum of `costs` under it.

    Raises:
        ValueError: If a cost is negative or NaN, the shape is wrong, or walls cut off the target.

    Examples:
        >>> import torch
        >>> shortest_path(torch.tensor([[1.0, 1.0, 9.0], [9.0, 9.0, 1.0], [9.0, 9.0, 1.0]]))
        tensor([[1., 1., 0.],
                [0., 0., 1.],
                [0., 0., 1.]])
    """
    costs, dtype, arcs, numbers = prepare(costs, graph)
    paths = _solve(costs, arcs, numbers) if is_concrete(costs) else _operator(costs.detach(), arcs, numbers)
    return paths.to(dtype)


# Tells `FenchelYoungLoss` and the like that one call can take all their samples.
shortest_path.problem_dims = Grid.dims  # type: ignore[attr-defined]


def solve(costs: Tensor, topology: Topology) -> tuple[Tensor, list[int]]:
    """Each problem's path, on the host, and its number of moves."""
    paths, counts = kernels("paths", "cpu")["dijkstra"](costs, rows_shape(costs, topology), topology)
    moves = counts.tolist()
    if moves and (worst := min(moves)) < 0:
        if worst == INVALID:
            raise invalid_costs(costs)
        raise unreachable_target(batch_shape(costs, topology), moves.index(worst))
    return paths, moves


def _solve(costs: Tensor, arcs: Tensor | None, numbers: list[int]) -> Tensor:
    return solve(costs, topology_of(costs, arcs, numbers))[0].to(costs.device)


_operator = define_operator("shortest_path", _solve, batched=1)

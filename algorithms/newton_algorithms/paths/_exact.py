"""Exact shortest paths."""

import numpy as np
from torch import Tensor

from newton_losses._core.operators import define_operator
from newton_losses._core.torch_private import is_concrete

from .._backends import kernels
from ..smoothing._declaration import Declaration, DeclaredSolver
from ..smoothing._perturbed import unmark
from ..smoothing._solutions import aligned, cast
from ._costs import check_graph, prepare, result_shape
from ._graph import Graph
from ._grid import Grid
from ._masks import build_masks
from ._topology import Operands
from ._trips import Trips, batch_shape, plan_trips


def shortest_path(costs: Tensor, graph: Graph | Grid | None = None, *, sparse: bool = False) -> Tensor:
    """The cheapest path of each problem, in float64: by Dijkstra's algorithm, or one sweep if acyclic.

    The solver runs on the host: costs on another device make one round trip per call.

    Args:
        costs: Of shape (..., height, width) on a grid and (..., edges) on a `Graph`. The batch axes broadcast
            against the ends. An infinite cost is a wall. Only an acyclic graph takes negative ones.
        graph: By default a grid with 8 neighbours, crossed from top left to bottom right.
        sparse: Whether to return a sparse COO tensor, whose size follows the paths' lengths.

    Returns:
        A 0/1 mask for each problem, shaped like its costs. It has no gradient: see `soft_shortest_path`,
            `RouteLoss`, `FenchelYoungLoss` and `blackbox`. The path's cost is the sum of `costs` under it.

    Raises:
        ValueError: If a cost is NaN or wrongly negative, the shape is wrong, or a target is unreachable.

    Examples:
        >>> import torch
        >>> shortest_path(torch.tensor([[1.0, 1.0, 9.0], [9.0, 9.0, 1.0], [9.0, 9.0, 1.0]]))
        tensor([[1., 1., 0.],
                [0., 0., 1.],
                [0., 0., 1.]])
    """
    costs, dtype, operands = prepare(costs, graph)
    return cast(_paths(costs, operands, sparse), dtype)


def _paths(costs: Tensor, operands: Operands, sparse: bool) -> Tensor:
    if sparse:
        places = solve(plan_trips(costs, *operands), None)[0].numpy()
        return build_masks(places, result_shape(costs, *operands[:2]), sparse=True).to(costs)
    return _solve(costs, *operands) if is_concrete(costs) else _operator(costs.detach(), *operands)


def _declare(costs: Tensor, graph: Graph | Grid | None = None, *, sparse: bool = False) -> Declaration:
    graph = check_graph(graph)
    costs, _, operands = prepare(costs, graph)
    (ends, arcs, numbers), axes = operands, 1 + costs.dim()
    if ends is not None:
        operands = Operands(ends[None], arcs, numbers)

    def solve_samples(samples: Tensor, may_be_sparse: bool) -> Tensor:
        return _paths(aligned(unmark(samples), axes), operands, may_be_sparse)

    return Declaration(graph.dims, batch_shape(costs, ends, arcs), not graph.is_acyclic, True, solve_samples)


def _declare_dims(graph: Graph | Grid | None = None, **_: object) -> int:
    return check_graph(graph).dims


_declared: DeclaredSolver = shortest_path  # type: ignore[assignment]
_declared.declare, _declared.declare_dims = _declare, _declare_dims


def solve(trips: Trips, shape: tuple[int, ...] | None = (-1,)) -> tuple[Tensor, np.ndarray]:
    """On the host, the masks in this shape or else the places of their ones, and each path's moves."""
    paths, counts = kernels("paths", "cpu")["dijkstra"](trips, shape)
    moves = counts.numpy()
    if len(moves) and moves[worst := moves.argmin()] < 0:
        raise trips.unreachable(worst)
    return paths, moves


def _solve(costs: Tensor, ends: Tensor | None, arcs: Tensor | None, numbers: list[int]) -> Tensor:
    trips = plan_trips(costs, ends, arcs, numbers)
    shape = costs.shape if ends is None else result_shape(costs, ends, arcs)
    paths = solve(trips, shape)[0]
    return paths if costs.is_cpu else paths.to(costs.device)


def _fake(costs: Tensor, ends: Tensor | None, arcs: Tensor | None, _: list[int]) -> Tensor:
    return costs.new_empty(result_shape(costs, ends, arcs))


_operator = define_operator("shortest_path", _solve, _fake, batched=2)

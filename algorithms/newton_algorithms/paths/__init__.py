"""Exact and relaxed shortest paths."""

from ._exact import shortest_path
from ._graph import Graph
from ._grid import Grid
from ._relaxed import soft_shortest_path
from ._route_loss import RouteLoss

__all__ = ["Graph", "Grid", "RouteLoss", "shortest_path", "soft_shortest_path"]

"""The CPU back end. Every kernel returns tensors, but for `dijkstra`, which returns arrays."""

from .bellman_ford import derivatives
from .dijkstra import dijkstra
from .route_flow import node_ranks, route_flow

KERNELS = {
    "dijkstra": dijkstra,
    "bellman_ford": derivatives,
    "route_flow": route_flow,
    "node_ranks": node_ranks,
}

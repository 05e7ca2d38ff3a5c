"""The CPU back end. Every kernel takes and returns tensors."""

from .bellman_ford import derivatives
from .dijkstra import dijkstra

KERNELS = {"dijkstra": dijkstra, "bellman_ford": derivatives}

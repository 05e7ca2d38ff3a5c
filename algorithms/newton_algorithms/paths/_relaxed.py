"""Relaxed shortest paths."""

from typing import Literal

from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, check_positive

from ._autograd import Settings, differentiable_path
from ._costs import prepare
from ._graph import Graph
from ._grid import Grid

_SHARPEST = 1e30  # β and its reciprocal stay well inside float32


def soft_shortest_path(
    costs: Tensor,
    graph: Graph | Grid | None = None,
    *,
    temperature: float = 0.1,
    steps: int | None = None,
    loop: Literal["for", "while"] = "for",
) -> Tensor:
    """How likely each cell or edge is to lie on the shortest path, by relaxed Bellman-Ford.

    Each of `steps` sweeps replaces every node's distance by a softmin-weighted mean over its arcs:

        π(u|v) = softmax over u of −(D(u) + c(u, v)) / temperature        D(v) = Σ π(u|v) (D(u) + c(u, v))

    A unit of mass then walks from the target to the source under the last π and marks what it crosses
    (Petersen et al., 2021). It is differentiable to any order, and fused on the CPU up to the second.

    Args:
        costs: As for `shortest_path`: non-negative, with infinity for a wall.
        graph: As for `shortest_path`.
        temperature: In units of cost. Keep it below the cost of a typical move, or the mass wanders.
        steps: A path with more nodes than this is cut short. By default it is three times the fewest nodes
            that a path can have, at least 32, and is doubled for a problem whose exact path needs that.
        loop: "for" walks `steps` steps, and tends to the exact path as the temperature falls. "while" halts
            softly once the source is marked.

    Returns:
        Values in [0, 1], shaped like `costs`.

    Raises:
        ValueError: If a cost is negative or NaN, the shape is wrong, or no path fits in `steps`.

    Examples:
        >>> import torch
        >>> costs = torch.tensor([[1.0, 2.0, 3.0], [4.0, 1.0, 2.0], [3.0, 2.0, 1.0]])
        >>> soft_shortest_path(costs, temperature=1.0, steps=6)
        tensor([[0.7898, 0.1041, 0.0086],
                [0.0144, 0.8987, 0.0869],
                [0.0090, 0.0846, 1.0000]])
    """
    check_positive("temperature", temperature)
    check_choice("loop", loop, ("for", "while"))
    if steps is not None:
        check_count("steps", steps)
    costs, dtype, arcs, numbers = prepare(costs, graph)
    sharpness = min(max(1 / float(temperature), 1 / _SHARPEST), _SHARPEST)
    settings = Settings((arcs, numbers, sharpness, steps, loop == "while"))
    return differentiable_path(costs, settings).to(dtype)

"""Relaxed shortest paths."""

from typing import Literal

from torch import Tensor

from newton_losses._core.arguments import check_choice, check_count, check_positive

from ._bellman_ford.autograd import Settings, differentiable_path
from ._costs import prepare, result_shape
from ._graph import Graph
from ._grid import Grid
from ._route_flow.autograd import route_flow

_SHARPEST = 1e30  # β and its reciprocal stay well inside float32


def check_temperature(temperature: float) -> float:
    """The temperature to compute with."""
    check_positive("temperature", temperature)
    return min(max(float(temperature), 1 / _SHARPEST), _SHARPEST)


def soft_shortest_path(
    costs: Tensor,
    graph: Graph | Grid | None = None,
    *,
    temperature: float = 0.1,
    steps: int | None = None,
    loop: Literal["for", "while"] | None = None,
) -> Tensor:
    """How likely each cell or edge is to lie on the route, if cheaper routes are likelier.

    By default this is the route flow (Dial, 1971). A route has probability ∝ exp(−cost / temperature), among
    those that lead ever farther from the source; on an acyclic graph, among all. The flow is conserved at
    every node, and tends to the exact path as the temperature falls.

    With `steps` or `loop` it is the published relaxation of Bellman-Ford (Petersen et al., 2021). Each sweep
    replaces every node's distance by a softmin-weighted mean over its arcs:

        π(u|v) = softmax over u of −(D(u) + c(u, v)) / temperature        D(v) = Σ π(u|v) (D(u) + c(u, v))

    A unit of mass then walks from the target to the source under the last π and marks what it crosses.

    Both are differentiable to any order, and have kernels up to the second.

    Args:
        costs: As for `shortest_path`.
        graph: As for `shortest_path`.
        temperature: In units of cost. Keep it below the cost of a typical move.
        steps: Bellman-Ford's sweeps. A path with more nodes is cut short. Given only `loop`, it is three
            times the fewest nodes that a path can have, at least 32, and doubled where the exact path needs.
        loop: Bellman-Ford's walk: "for" takes `steps` steps, and "while" halts softly once the source is
            marked. Given only `steps`, it is "for".

    Returns:
        Values in [0, 1] for each problem, shaped like its costs.

    Raises:
        ValueError: As `shortest_path` does, or if no path fits in `steps`.

    Examples:
        >>> import torch
        >>> graph = Graph(["sa", "ab", "am", "mb", "bt"], "s", "t")
        >>> soft_shortest_path(torch.tensor([1.0, 2.0, 1.0, 1.0, 1.0]), graph)
        tensor([1.0000, 0.5000, 0.5000, 0.5000, 1.0000])
        >>> costs = torch.tensor([[1.0, 2.0, 3.0], [4.0, 1.0, 2.0], [3.0, 2.0, 1.0]])
        >>> soft_shortest_path(costs, temperature=1.0, steps=6)
        tensor([[0.7898, 0.1041, 0.0086],
                [0.0144, 0.8987, 0.0869],
                [0.0090, 0.0846, 1.0000]])
    """
    temperature = check_temperature(temperature)
    if loop is not None:
        check_choice("loop", loop, ("for", "while"))
    if steps is not None:
        check_count("steps", steps)
    costs, dtype, operands = prepare(costs, graph)
    if steps is None and loop is None:
        return route_flow(costs, operands, temperature).to(dtype)
    if operands.ends is not None:
        costs = costs.expand(result_shape(costs, operands.ends, operands.arcs))
    settings = Settings((*operands, 1 / temperature, steps, loop == "while"))
    return differentiable_path(costs, settings).to(dtype)

"""Checks a batch, settles each problem's number of steps, and hands it to the kernel or the definition."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.operators import define_operator

from .._backends import kernels
from . import _definition
from ._costs import batch_shape, invalid_costs, rows_shape, unreachable_target
from ._definition import Problem
from ._exact import solve
from ._topology import Topology, topology_of

Backend = Callable[..., tuple[Tensor, Tensor, Tensor]]
# Each problem of a batch belongs to one group, given by its rows: None means all.
Groups = list[tuple[Problem, Tensor | None]]

_FEWEST_DEFAULT_STEPS = 32
_LARGEST_HISTORY = 2**27  # steps × (nodes + costs): 8 GiB a thread in float32


def plan(
    costs: Tensor,
    arcs: Tensor | None,
    numbers: list[int],
    sharpness: float,
    steps: int | None,
    is_while: bool,
) -> Groups:
    """Check the costs, and group their problems by number of steps."""
    topology = topology_of(costs, arcs, numbers)
    if steps is None:
        own_steps = _default_steps(costs, topology)
        counts = np.unique(own_steps).tolist()
    elif steps < topology.fewest_moves:
        raise ValueError(
            f"steps={steps} is too few: the target is at least {topology.fewest_moves} moves away"
        )
    elif not costs.min() >= 0:
        raise invalid_costs(costs)
    else:
        counts = [steps]
    size = len(topology.starts) - 1 + rows_shape(costs, topology)[1]
    if counts[-1] * size > _LARGEST_HISTORY:
        raise ValueError(
            f"{counts[-1]:,} steps over {size:,} nodes and costs pass the relaxation's limit of "
            f"{_LARGEST_HISTORY:,} in all. Use fewer steps, or learn through shortest_path."
        )
    problems = [Problem(topology, sharpness, count, is_while) for count in counts]
    if len(problems) == 1:
        return [(problems[0], None)]
    return [(problem, torch.from_numpy((own_steps == problem.steps).nonzero()[0])) for problem in problems]


def _default_steps(costs: Tensor, topology: Topology) -> np.ndarray:
    """Three times the fewest nodes a path can have, doubled until the exact path fills at most two thirds.

    Ordinary problems all get the first figure, so the result is smooth in their costs.
    """
    base = max(3 * (topology.fewest_moves + 1), _FEWEST_DEFAULT_STEPS)
    nodes_on_path = np.array(solve(costs, topology)[1]) + 1
    return base << np.ceil(np.log2(1.5 * nodes_on_path / base)).clip(min=0).astype(np.int64)


def evaluate(
    backend: Backend, groups: Groups, costs: Tensor, *directions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a backend's `derivatives` on any batch axes, and raise where it did not reach the target."""
    topology = groups[0][0].topology
    inputs = [x if x is None else x.reshape(rows_shape(costs, topology)) for x in (costs, *directions)]
    parts = [
        backend(problem, *(x if x is None or rows is None else x[rows] for x in inputs))
        for problem, rows in groups
    ]
    path, gradient, reached = parts[0]
    if len(groups) > 1:
        order = torch.cat([rows for _, rows in groups if rows is not None]).argsort()
        path, gradient, reached = (torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))

    if topology.is_grid:  # the source's cost enters no distance
        reached = reached & (costs.flatten(-2)[..., topology.source].flatten() < torch.inf)
    if not reached.all():
        row, within = int(reached.int().argmin()), f" of up to steps={groups[-1][0].steps} moves"
        raise unreachable_target(batch_shape(costs, topology), row, within)
    return path.contiguous().view(costs.shape), gradient.contiguous().view(costs.shape)


def _run(
    costs: Tensor,
    cotangent: Tensor | None,
    tangent: Tensor | None,
    arcs: Tensor | None,
    numbers: list[int],
    sharpness: float,
    steps: int | None,
    is_while: bool,
) -> tuple[Tensor, Tensor]:
    if not costs.numel():
        return _fake(costs)
    backend = kernels("paths", costs.device.type).get("bellman_ford", _definition.derivatives)
    groups = plan(costs, arcs, numbers, sharpness, steps, is_while)
    return evaluate(backend, groups, costs, cotangent, tangent)


def _fake(costs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return costs.new_empty(costs.shape), costs.new_empty(costs.shape)


relaxed_operator = define_operator("soft_shortest_path", _run, _fake, batched=3)

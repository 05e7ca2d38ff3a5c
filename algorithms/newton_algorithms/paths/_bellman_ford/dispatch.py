"""Checks a batch, settles each problem's number of steps, and hands it to the kernel or the definition."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.operators import define_operator

from ..._backends import kernels
from .._exact import solve
from .._trips import INDEX, SOURCE, STORED, TARGET, Trips, plan_trips
from . import definition
from .definition import Problem

Backend = Callable[..., tuple[Tensor, Tensor, Tensor]]

_FEWEST_DEFAULT_STEPS = 32
_LARGEST_HISTORY = 2**27  # steps × (nodes + costs): 8 GiB a thread in float32


class Plan(NamedTuple):
    """Problems with the same ends and steps form a group, given by its rows: None means all."""

    trips: Trips
    groups: list[tuple[Problem, Tensor | None]]


def plan(
    costs: Tensor,
    ends: Tensor | None,
    arcs: Tensor | None,
    numbers: list[int],
    sharpness: float,
    steps: int | None,
    is_while: bool,
) -> Plan:
    """Check the costs, which have a row for every problem, and group the problems."""
    trips = plan_trips(costs, ends, arcs, numbers)
    fewest_moves = _fewest_moves(trips, share_ends=ends is None)
    if steps is not None and steps < fewest_moves.max():
        raise ValueError(f"steps={steps} is too few: the target is at least {fewest_moves.max()} moves away")
    own_steps = _default_steps(trips, fewest_moves) if steps is None else np.full(len(trips.table), steps)
    size, most = trips.topology.nodes + trips.costs.shape[1], int(own_steps.max())
    if most * size > _LARGEST_HISTORY:
        raise ValueError(
            f"{most:,} steps over {size:,} nodes and costs pass Bellman-Ford's limit of "
            f"{_LARGEST_HISTORY:,} in all. Use fewer, or leave out `steps` and `loop` to get the route flow."
        )
    members: dict[tuple[int, int, int], list[int]] = {}
    keys = zip(
        trips.table[:, SOURCE].tolist(), trips.table[:, TARGET].tolist(), own_steps.tolist(), strict=True
    )
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    return Plan(
        trips,
        [
            (
                Problem(trips.topology, source, target, sharpness, count, is_while),
                None if len(members) == 1 else torch.tensor(rows, device="cpu"),
            )
            for (source, target, count), rows in members.items()
        ],
    )


def _fewest_moves(trips: Trips, *, share_ends: bool) -> np.ndarray:
    """Of each problem's paths, whatever the costs and walls."""
    table = trips.table[: 1 if share_ends else None].copy()
    table[:, STORED], table[:, INDEX] = 0, np.arange(len(table))
    return solve(trips._replace(costs=np.ones_like(trips.costs[:1]), table=table))[1]


def _default_steps(trips: Trips, fewest_moves: np.ndarray) -> np.ndarray:
    """Three times the fewest nodes a path can have, doubled until the exact path fills at most two thirds.

    Ordinary problems all get the first figure, so the result is smooth in their costs.
    """
    base = np.maximum(3 * (fewest_moves + 1), _FEWEST_DEFAULT_STEPS)
    nodes_on_path = solve(trips)[1] + 1
    return base << np.ceil(np.log2(1.5 * nodes_on_path / base)).clip(min=0).astype(np.int64)


def backend_for(costs: Tensor) -> Backend:
    return kernels("paths", costs.device.type).get("bellman_ford", definition.derivatives)


def evaluate(
    backend: Backend, planned: Plan, costs: Tensor, *directions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a backend's `derivatives` on any batch axes, and raise where it did not reach the target."""
    trips, groups = planned
    shape = len(trips.table), trips.costs.shape[1]
    inputs = [x if x is None else x.reshape(shape) for x in (costs, *directions)]
    parts = [
        backend(problem, *(x if x is None or rows is None else x[rows] for x in inputs))
        for problem, rows in groups
    ]
    path, gradient, reached = parts[0]
    if len(groups) > 1:
        order = torch.cat([rows for _, rows in groups if rows is not None]).argsort()
        path, gradient, reached = (torch.cat(pieces)[order] for pieces in zip(*parts, strict=True))

    arrived = reached.numpy(force=True)
    if trips.topology.is_grid:  # the source's cost enters no distance
        arrived = arrived & (trips.costs[trips.table[:, STORED], trips.table[:, SOURCE]] < np.inf)
    if not arrived.all():
        most = max(problem.steps for problem, _ in groups)
        raise trips.unreachable(int(arrived.argmin()), f" of up to steps={most} moves")
    return path.contiguous().view(costs.shape), gradient.contiguous().view(costs.shape)


def _run(
    costs: Tensor,
    cotangent: Tensor | None,
    tangent: Tensor | None,
    ends: Tensor | None,
    arcs: Tensor | None,
    numbers: list[int],
    sharpness: float,
    steps: int | None,
    is_while: bool,
) -> tuple[Tensor, Tensor]:
    if not costs.numel():
        return _fake(costs)
    planned = plan(costs, ends, arcs, numbers, sharpness, steps, is_while)
    return evaluate(backend_for(costs), planned, costs, cotangent, tangent)


def _fake(costs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return costs.new_empty(costs.shape), costs.new_empty(costs.shape)


relaxed_operator = define_operator("bellman_ford", _run, _fake, batched=4)

"""Relaxed Bellman-Ford (Petersen et al., 2021) in torch: the definition, which runs on every device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._topology import Topology
from .._vjp import vjp

FAR = 1e37  # the distance of an unreached node and the cost of a wall, since ∞ would give NaN
HALT = 1e-5  # the While loop ends once it is this unlikely to be running
_WHILE_STEPS = 1024
_HALVINGS = 32  # once the source is marked, each step halves R: 17 of them reach HALT
_STEPS_BETWEEN_CHECKS = 8  # each look at R waits for the device


class Problem(NamedTuple):
    """Everything but the costs. `sharpness` is β, the temperature's reciprocal."""

    topology: Topology
    source: int
    target: int
    sharpness: float
    steps: int
    is_while: bool

    @property
    def trace_steps(self) -> int:
        return max(_WHILE_STEPS, self.steps + _HALVINGS) if self.is_while else self.steps


def soft_path(problem: Problem, costs: Tensor) -> tuple[Tensor, Tensor]:
    """The relaxed path for each row of `costs`, and whether the sweeps reached its target."""
    (starts, tails_array, slots_array), is_grid = problem.topology.entering, problem.topology.is_grid
    source, target = problem.source, problem.target
    nodes, (rows, size), beta = len(starts) - 1, costs.shape, problem.sharpness
    arcs = np.stack([np.repeat(np.arange(nodes), np.diff(starts)), tails_array, slots_array])
    heads, tails, slots = torch.from_numpy(arcs[:, arcs[0] != source]).to(costs.device)
    source_slot = source if is_grid else size

    arc_costs = costs.T.clamp(max=FAR).index_select(0, slots)
    node = torch.arange(nodes, device=costs.device)[:, None].expand(nodes, rows)
    zeros = torch.zeros(nodes, rows, dtype=costs.dtype, device=costs.device)
    distance = initial = zeros.masked_fill(node != source, FAR)
    for _ in range(problem.steps):
        offer = distance.index_select(0, tails) + arc_costs
        least = initial.scatter_reduce(0, heads[:, None].expand_as(offer), offer.detach(), "amin")
        # The clamp keeps 0 × FAR out of the derivatives.
        gap = (offer - least.index_select(0, heads)).clamp(max=1000 / beta)
        weight = (-beta * gap).exp().masked_fill(offer >= FAR, 0)
        weight = weight / zeros.index_add(0, heads, weight).clamp(min=0.5).index_select(0, heads)
        distance = least.index_add(0, heads, weight * gap)

    slot = torch.arange(size + (not is_grid), device=costs.device)[:, None]
    at_source = (slot == source_slot).to(costs.dtype)
    mass, result = zeros.masked_fill(node == target, 1), at_source.new_zeros(len(slot), rows)
    unvisited, running = result + 1, zeros[0] + 1
    for step in range(problem.trace_steps):
        if problem.is_while:
            running = running * (beta * unvisited[source_slot]).sigmoid()
            running = running * (running > HALT)
            if step % _STEPS_BETWEEN_CHECKS == 0 and not running.is_meta and not running.any():
                break
        moved = mass.index_select(0, heads) * weight
        newly = (at_source * mass[source]).index_add(0, slots, moved) * unvisited
        mass, unvisited = zeros.index_add(0, tails, moved), unvisited - newly
        result = result.addcmul(running, newly)
    return result[:size].T, distance[target] < FAR


def derivatives(
    problem: Problem, costs: Tensor, cotangent: Tensor | None, tangent: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The path Y, the gradient of ⟨cotangent, Y⟩ (zeros without a cotangent), and `reached`.

    With a tangent, the first two are replaced by their derivatives along it.
    """
    if cotangent is None:
        path, reached = soft_path(problem, costs)
        return path, torch.zeros_like(path), reached
    if tangent is None:
        (path, reached), (gradient,) = vjp(lambda c: soft_path(problem, c), [costs], (cotangent,))
        return path, gradient, reached

    def lower(c: Tensor, g: Tensor) -> tuple[Tensor, ...]:
        return derivatives(problem, c, g, None)[1:]

    (_, reached), (curvature, path_slope) = vjp(lower, [costs, cotangent], (tangent,))
    return path_slope, curvature, reached

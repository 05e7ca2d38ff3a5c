"""Relaxed Bellman-Ford on the CPU: problems go through the sweeps in blocks of eight."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, count_workers, tasks_of
from newton_losses._core.simd import Arrays
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.lanes import WIDTH, empty

from .._bellman_ford.definition import FAR, Problem
from .sweeps import Graph, relax, relax_adjoint, trace, trace_adjoint

# β, the number of sweeps, the most steps of the walk back, whether that halts, and whether to differentiate.
Settings = tuple[float, int, int, bool, bool]


def derivatives(
    problem: Problem, costs: Tensor, cotangent: Tensor | None, tangent: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`definition.derivatives`, fused."""
    (starts, tails, slots), is_grid = problem.topology.entering, problem.topology.is_grid
    source, target = problem.source, problem.target
    rows, size = costs.shape
    blocks, parts = -(-rows // WIDTH), 1 if tangent is None else 2
    # Spare lanes repeat the last problem, so that they never prolong a loop.
    lanes = np.minimum(np.arange(blocks * WIDTH), rows - 1).reshape(blocks, WIDTH)
    dtype = costs.numpy(force=True).dtype
    # Costs, cotangents, results and gradients; each with values, and slopes if there is a tangent.
    arrays = np.zeros((4, blocks, size + (not is_grid), parts, WIDTH), dtype)
    for array, part, tensor in ((0, 0, costs), (0, 1, tangent), (1, 0, cotangent)):
        if tensor is not None:
            arrays[array, :, :size, part] = tensor.numpy(force=True)[lanes].transpose(0, 2, 1)
    np.minimum(arrays[0, :, :, 0], FAR, out=arrays[0, :, :, 0])

    graph = starts, tails, slots, source, target, source if is_grid else size
    settings = problem.sharpness, problem.steps, problem.trace_steps, problem.is_while, cotangent is not None
    workers = count_workers(blocks, 0.004 * blocks * problem.steps * len(tails))
    distances = np.empty((blocks, 1, parts, WIDTH), dtype)
    _solve(workers, graph, settings, tuple(x[..., 0, :] if parts == 1 else x for x in (arrays, distances)))

    found = arrays[2:, :, :size, -1].transpose(0, 1, 3, 2).reshape(2, blocks * WIDTH, size)[:, :rows]
    reached = distances[:, 0, 0].reshape(-1)[:rows] < FAR
    return torch.from_numpy(found[0].copy()), torch.from_numpy(found[1].copy()), torch.from_numpy(reached)


@Kernel
def _solve(worker: int, workers: int, graph: Graph, settings: Settings, outputs: Arrays) -> None:
    (sharpness, steps, most_steps, is_while, backward), (arrays, distances) = settings, outputs
    nodes, loop = len(graph[0]) - 1, (sharpness, is_while)
    for block in tasks_of(worker, workers, len(distances)):
        costs, cotangents = as_lanes(arrays[0, block]), as_lanes(arrays[1, block])
        results, gradients = as_lanes(arrays[2, block]), as_lanes(arrays[3, block])
        history, state = empty((steps + 1 if backward else 2, nodes), costs[0]), nodes + 2 * len(costs) + 1
        weights = relax(graph, costs, sharpness, steps, history)
        as_lanes(distances[block])[0] = history[steps % len(history), graph[4]]
        length = most_steps
        if is_while or not backward:  # the While loop's length must be known before its history is allocated
            length = trace(graph, weights, loop, length, empty((2, state), costs[0]), results)
        if backward:
            trail = empty((length + 1, state), costs[0])
            length = trace(graph, weights, loop, length, trail, results)
            d_weights = trace_adjoint(graph, weights, loop, trail[: length + 1], cotangents)
            for slot, gradient in enumerate(
                relax_adjoint(graph, costs, sharpness, history, weights, d_weights)
            ):
                gradients[slot] = gradient

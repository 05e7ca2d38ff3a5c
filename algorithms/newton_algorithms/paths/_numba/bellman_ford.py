"""Relaxed Bellman-Ford on the CPU: problems go through the sweeps in blocks of eight."""

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, count_workers, helper, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.lanes import WIDTH

from .._definition import FAR, Problem
from .sweeps import WEIGHTS, Graph, relax, relax_adjoint, trace, trace_adjoint

# β, the number of sweeps, the most steps of the walk back, whether that halts, and whether to differentiate.
Settings = tuple[float, int, int, bool, bool]


def derivatives(
    problem: Problem, costs: Tensor, cotangent: Tensor | None, tangent: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`_definition.derivatives`, fused."""
    starts, tails, slots, source, target, _, is_grid = problem.topology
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
    distances = np.empty((blocks, WIDTH), dtype)
    workers = count_workers(blocks, 0.004 * blocks * problem.steps * len(tails))
    _solve(workers, graph, settings, (arrays[:, :, :, 0] if parts == 1 else arrays, distances))

    result, gradient = (
        arrays[2:, :, :size, -1].transpose(0, 1, 3, 2).reshape(2, blocks * WIDTH, size)[:, :rows]
    )
    reached = distances.reshape(-1)[:rows] < FAR
    return torch.from_numpy(result.copy()), torch.from_numpy(gradient.copy()), torch.from_numpy(reached)


@Kernel
def _solve(worker: int, workers: int, graph: Graph, settings: Settings, outputs: Arrays) -> None:
    for block in tasks_of(worker, workers, len(outputs[1])):
        _solve_block(graph, settings, outputs[0], outputs[1], block)


@helper
def _solve_block(graph: Graph, settings: Settings, arrays: Array, distances: Array, block: int) -> None:
    sharpness, steps, trace_steps, is_while, backward = settings
    costs, cotangents = arrays[0, block], arrays[1, block]
    results, d_costs = arrays[2, block], arrays[3, block]
    nodes, arcs, lanes, dtype = len(graph[0]) - 1, len(graph[1]), costs.shape[1:], costs.dtype
    state = nodes + 2 * len(costs) + 1
    per_arc = np.zeros((3, arcs, *lanes), dtype)
    weights, loop = per_arc[WEIGHTS], (sharpness, is_while)

    history = np.empty((steps + 1 if backward else 2, nodes, *lanes), dtype)
    relax(graph, costs, sharpness, steps, history, per_arc)
    distance = history[steps % len(history), graph[4]].reshape(-1)
    for lane in range(WIDTH):
        distances[block, lane] = distance[lane]

    if is_while or not backward:  # the While loop's length must be known before its history is allocated
        trace_steps = trace(graph, weights, loop, trace_steps, np.empty((2, state, *lanes), dtype), results)
    if backward:
        trail, d_trail = (
            np.empty((trace_steps + 1, state, *lanes), dtype),
            np.zeros((2, state, *lanes), dtype),
        )
        trace_steps = trace(graph, weights, loop, trace_steps, trail, results)
        trace_adjoint(graph, per_arc, loop, trail[: trace_steps + 1], cotangents, d_trail)
        relax_adjoint(graph, costs, sharpness, history, per_arc, np.zeros((2, nodes, *lanes), dtype), d_costs)

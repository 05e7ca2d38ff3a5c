"""Relaxed Bellman-Ford on the CPU: problems go through the sweeps in blocks of eight."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .._jit import Kernel, jit
from .._lanes.vector import WIDTH
from ._definition import Problem
from ._sweeps import FAR, relax, relax_adjoint, trace, trace_adjoint

Array = np.ndarray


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
    work = 0.004 * blocks * problem.steps * len(tails)
    _solve_blocks(
        *graph, *settings, arrays[:, :, :, 0] if parts == 1 else arrays, distances, microseconds=work
    )

    result, gradient = (
        arrays[2:, :, :size, -1].transpose(0, 1, 3, 2).reshape(2, blocks * WIDTH, size)[:, :rows]
    )
    reached = distances.reshape(-1)[:rows] < FAR
    return torch.from_numpy(result.copy()), torch.from_numpy(gradient.copy()), torch.from_numpy(reached)


@Kernel
def _solve_blocks(
    starts: Array,
    tails: Array,
    slots: Array,
    source: int,
    target: int,
    source_slot: int,
    sharpness: float,
    steps: int,
    trace_steps: int,
    is_while: bool,
    backward: bool,
    arrays: Array,
    distances: Array,
) -> None:
    for block in numba.prange(len(distances)):
        graph = starts, tails, slots, source, target, source_slot
        _solve_block(
            graph, sharpness, steps, trace_steps, is_while, backward, arrays, distances, np.int64(block)
        )


@jit()
def _solve_block(
    graph: Any,
    sharpness: float,
    steps: int,
    trace_steps: int,
    is_while: bool,
    backward: bool,
    arrays: Array,
    distances: Array,
    block: int,
) -> None:
    costs, cotangents = arrays[0, block], arrays[1, block]
    results, d_costs = arrays[2, block], arrays[3, block]
    nodes, arcs, lanes, dtype = len(graph[0]) - 1, len(graph[1]), costs.shape[1:], costs.dtype
    state = nodes + 2 * len(costs) + 1
    per_arc = np.zeros((3, arcs, *lanes), dtype)
    weights, offers, d_weights = per_arc[0], per_arc[1], per_arc[2]

    history = np.empty((steps + 1 if backward else 2, nodes, *lanes), dtype)
    relax(graph, costs, sharpness, steps, history, weights, offers)
    distance = history[steps % len(history), graph[4]].reshape(-1)
    for lane in range(WIDTH):
        distances[block, lane] = distance[lane]

    if is_while or not backward:  # the While loop's length must be known before its history is allocated
        trace_steps = trace(
            graph, weights, sharpness, trace_steps, is_while, np.empty((2, state, *lanes), dtype), results
        )
    if backward:
        trail = np.empty((trace_steps + 1, state, *lanes), dtype)
        trace_steps = trace(graph, weights, sharpness, trace_steps, is_while, trail, results)
        d_trail = np.zeros((2, state, *lanes), dtype)
        trace_adjoint(graph, weights, sharpness, trace_steps, is_while, trail, cotangents, d_trail, d_weights)
        d_distances = np.zeros((2, nodes, *lanes), dtype)
        relax_adjoint(graph, costs, sharpness, history, weights, offers, d_weights, d_distances, d_costs)

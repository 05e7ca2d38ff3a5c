"""The ranking loss of a sorting network, with its gradient and Hessian.

Each item has two columns: the indicator of the items with its label, and that of all others. They arrive as
log M and log(1 − M), so the loss is a weighted sum of the columns' entries, and no column needs another.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from newton_losses._core.triton_kernel import kernel

from .._methods import Network
from .blocks import choose_block
from .elementary import log1p
from .launch import launch
from .sweeps import LOG_ZERO, carry, carry_back, compare, open_tape, pull_back

_LOG_HALF = tl.constexpr(math.log(0.5))
_HESSIAN_ENTRIES_AT_ONCE = 2**26


@triton.jit
def _arrange(present: tl.tensor, wires: tl.tensor, scratch: tl.tensor) -> tl.tuple:
    """How many items are present, and the item on each wire once those have moved to the front."""
    so_far, count = tl.cumsum(present.to(tl.int32), 2), tl.sum(present.to(tl.int32), 2, keep_dims=True)
    tl.store(scratch + tl.where(present, so_far - 1 - wires, count - so_far), wires)
    tl.debug_barrier()
    item = tl.load(scratch).to(tl.int32)
    tl.debug_barrier()
    return count, item


@kernel
def network_loss(
    scores: tl.tensor,
    wiring: tl.tensor,
    tapes: tl.tensor,
    tape_size: tl.int32,
    n: tl.int32,
    layers: tl.int32,
    all_tasks: tl.int32,
    steepness: tl.float64,
    limit: tl.float64,
    labels: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    losses: tl.tensor,
    gradients: tl.tensor,
    scale: tl.float64,
    wants_gradient: tl.int32,
    weighs_items: tl.int32,
    DISTRIBUTION: tl.constexpr,
    COLUMNS: tl.constexpr,
    TASKS: tl.constexpr,
    WIRES: tl.constexpr,
    LOGS: tl.constexpr,
    TANGENTS: tl.constexpr,
) -> None:
    """Write each task's part of a loss and its gradient, or under `TANGENTS` of a row of wH.

    The `weights` are the lists' under `TANGENTS`, and else the items', if it `weighs_items`. Infinite scores
    are left out.
    """
    dtype: tl.constexpr = tapes.dtype.element_ty
    columns, tasks = tl.arange(0, COLUMNS)[:, None, None], tl.arange(0, TASKS)[None, :, None]
    wires, parts = tl.arange(0, WIRES)[None, None, :], tl.cdiv(2 * n, COLUMNS)
    fields, block = open_tape(tapes, tape_size, tasks, columns, wires)
    bound, rate = tl.full((1, 1, 1), limit, dtype), tl.full((1, 1, 1), steepness, dtype)
    for first in range(tl.program_id(0) * TASKS, all_tasks, tl.num_programs(0) * TASKS):
        task = first + tasks
        row, exists = task // parts, task < all_tasks
        i = (row // n if TANGENTS else row).to(tl.int64)
        weight, stored = tl.full((1, 1, 1), scale, dtype), exists & (wires < n)
        if TANGENTS:
            weight = tl.load(weights + i, exists, other=0).to(dtype)
        needed = stored & (weight != 0) if TANGENTS else stored
        score = tl.load(scores + i * n + wires, needed, other=math.inf)
        count, item = _arrange(tl.abs(score) != math.inf, wires, fields)
        real = wires < count
        x = tl.load(scores + i * n + item, real, other=0).to(dtype)
        label = tl.load(labels + i * n + item, real, other=0)
        unknown = tl.max(((x != x) | (label != label)).to(tl.int32), 2, keep_dims=True) > 0
        x = tl.minimum(tl.maximum(tl.where(x == x, x, 0), -bound), bound)

        column = task % parts * COLUMNS + columns
        counted, complement = column // 2 < count, column % 2 == 1
        owner = i * n + tl.sum(tl.where(wires == column // 2, item, 0), 2, keep_dims=True)
        own = tl.load(labels + owner, counted, other=0)
        if not TANGENTS:
            weight = weight * tl.load(weights + owner, counted & (weighs_items != 0), other=1).to(dtype)
        members = real & (label == own)
        size = tl.sum(members.to(tl.int32), 2, keep_dims=True)
        lower = tl.sum((real & (label < own)).to(tl.int32), 2, keep_dims=True)
        right = (lower <= wires) & (wires < lower + size)
        # Tied items repeat each other's columns. A list with one label has nothing to learn.
        share = weight / tl.maximum(size * count * count, 1).to(dtype)
        adjoint = tl.where(real & counted & (size < count) & (right != complement), -share, 0)

        # A Hessian often weights only a sample of the lists, and the others then take no step.
        network = wiring, n, tl.where(tl.max(count) > 0, layers, 0), count, wires, fields, block
        compare(x, (real & (item == row % n)).to(dtype), network, rate, DISTRIBUTION, LOGS, TANGENTS)
        logs = carry((members == complement).to(dtype) * LOG_ZERO, network, False, LOGS, TANGENTS)
        if not TANGENTS:
            # The log of a mass near 1 has lost its digits, which its complement still has.
            opposite = tl.gather(logs, tl.broadcast_to(columns ^ 1, logs.shape), 0)
            logs = tl.where(opposite < _LOG_HALF, log1p(-tl.exp(tl.minimum(opposite, _LOG_HALF))), logs)
            loss = tl.sum(tl.sum(adjoint * logs, 0, keep_dims=True), 2, keep_dims=True)
            tl.store(losses + task, tl.where(unknown, math.nan, loss), exists)
            tl.store(counts + i, count, exists & (task % parts == 0))
        if wants_gradient != 0:
            carry_back(adjoint, network, False, LOGS, TANGENTS)
            gradient = pull_back(tl.zeros_like(x), network, True, TANGENTS)
            gradient = tl.where(unknown & real, 0 if TANGENTS else math.nan, gradient)
            tl.store(gradients + task.to(tl.int64) * n + item, gradient, stored)


def losses(
    method: Network, x: Tensor, labels: Tensor, gradient: bool, scale: float, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each list's loss, its gradient if that is wanted, and how many of its items count."""
    (batch, n), block = x.shape, choose_block(x.shape[1])
    parts, counts = block.parts(2 * n), x.new_empty(batch, dtype=torch.int64)
    values, gradients = x.new_empty(batch, parts), x.new_empty(batch, parts, n)
    arguments = labels, x if weights is None else weights.contiguous(), counts, values, gradients
    options = scale, int(gradient), int(weights is not None)
    launch(network_loss, method, x, block, batch * parts, *arguments, *options, LOGS=True, TANGENTS=False)
    return values.sum(1), gradients.sum(1) if gradient else torch.zeros_like(x), counts


def hessian_sum(method: Network, x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Σ wᵢHᵢ, without the lists that hold a NaN."""
    n, block = x.shape[1], choose_block(x.shape[1])
    parts, total = block.parts(2 * n), x.new_zeros(n, n)
    tensors = x, labels, weights.to(x).contiguous()
    at_once = _HESSIAN_ENTRIES_AT_ONCE // (parts * n * n)
    for scores, *lists in zip(*(tensor.split(at_once) for tensor in tensors), strict=True):
        rows = x.new_empty(len(scores), n, parts, n)
        arguments = *lists, rows, rows, rows, 1.0, 1, 0
        launch(network_loss, method, scores, block, rows.numel() // n, *arguments, LOGS=True, TANGENTS=True)
        total += rows.sum((0, 2))
    return (total + total.T) / 2

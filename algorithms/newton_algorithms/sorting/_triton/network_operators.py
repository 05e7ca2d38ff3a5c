"""A sorting network's sorted values, its matrix P, or weights times P; or their gradient."""

import triton.language as tl
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.triton_kernel import kernel

from .._methods import Network
from .blocks import choose_block
from .launch import launch
from .sweeps import LOG_ZERO, carry, carry_back, compare, open_tape, pull_back


@kernel
def network_operator(
    scores: tl.tensor,
    wiring: tl.tensor,
    tapes: tl.tensor,
    tape_size: tl.int32,
    n: tl.int32,
    layers: tl.int32,
    all_tasks: tl.int32,
    steepness: tl.float64,
    limit: tl.float64,
    counts: tl.tensor,
    weights: tl.tensor,
    cotangent: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    backward: tl.int32,
    DISTRIBUTION: tl.constexpr,
    COLUMNS: tl.constexpr,
    TASKS: tl.constexpr,
    WIRES: tl.constexpr,
    LOGS: tl.constexpr,
    OPERATION: tl.constexpr,
) -> None:
    """Write the result (list, row, item), or else each task's part of the gradient for such a cotangent."""
    dtype: tl.constexpr = tapes.dtype.element_ty
    columns, tasks = tl.arange(0, COLUMNS)[:, None, None], tl.arange(0, TASKS)[None, :, None]
    wires, parts = tl.arange(0, WIRES)[None, None, :], tl.cdiv(rows, COLUMNS)
    fields, block = open_tape(tapes, tape_size, tasks, columns, wires)
    bound, rate = tl.full((1, 1, 1), limit, dtype), tl.full((1, 1, 1), steepness, dtype)
    for first in range(tl.program_id(0) * TASKS, all_tasks, tl.num_programs(0) * TASKS):
        task = first + tasks
        i, row, exists = (task // parts).to(tl.int64), task % parts * COLUMNS + columns, task < all_tasks
        count = tl.load(counts + i, exists, other=0).to(tl.int32)
        real, stored, entries = wires < count, exists & (wires < n), (i * rows + row) * n + wires
        network = wiring, n, layers, count, wires, fields, block
        x = tl.minimum(tl.maximum(tl.load(scores + i * n + wires, real, other=0).to(dtype), -bound), bound)
        result = compare(x, x, network, rate, DISTRIBUTION, LOGS, False)
        if OPERATION == "matrix":
            result = carry((row == wires).to(dtype), network, True, LOGS, False)
        elif OPERATION != "sort":
            start = tl.load(weights + i * n + wires, real, other=0).to(dtype)
            result = carry(tl.maximum(tl.log(start), LOG_ZERO) if LOGS else start, network, True, LOGS, False)
        if backward == 0:
            tl.store(out + entries, tl.where(real & (row < count), result, 0), stored & (row < rows))
        else:
            adjoint = tl.load(cotangent + entries, real & (row < count), other=0).to(dtype)
            if OPERATION == "sort":
                gradient = pull_back(adjoint, network, False, False)
            else:
                carry_back(adjoint, network, True, LOGS, False)
                gradient = pull_back(tl.zeros_like(x), network, True, False)
            tl.store(out + task.to(tl.int64) * n + wires, gradient, stored)


def operate(method: Network, operation: str, x: Tensor, count: Tensor, *weights: Tensor) -> Linearised:
    (batch, n), square, x = x.shape, operation == "matrix", x.detach().contiguous()
    block, rows = choose_block(n, one_column=not square), n if square else 1
    parts, rank_weights = block.parts(rows), weights[0].expand_as(x).contiguous() if weights else x

    def run(cotangent: Tensor, backward: bool, *shape: int) -> Tensor:
        out, constants = x.new_empty(shape), {"LOGS": operation == "log_top", "OPERATION": operation}
        arguments = count, rank_weights, cotangent.contiguous(), out, rows, int(backward)
        launch(network_operator, method, x, block, batch * parts, *arguments, **constants)
        return out

    result = run(x, False, batch, n, n) if square else run(x, False, batch, n)
    return result, lambda cotangent: run(cotangent, True, batch, parts, n).sum(1)

"""What the kernels do to one small matrix: check it, and work on its rows in SIMD lanes."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from torch import Tensor

from ..._core.launcher import Kernel, as_array, count_workers, helper, inline
from ..._core.simd import Array, Arrays, Vector
from ..._core.simd.elementary import total
from ..._core.simd.lanes import WIDTH, Lanes, constant, lane_numbers, zeros
from .._symmetric import GRADED


def as_batch(A: Tensor) -> Array:
    """Contiguous, with one batch axis."""
    array = as_array(A)
    return array if array.ndim == 3 else array.reshape(-1, *array.shape[-2:])


def as_symmetric_batch(A: Tensor) -> Array:
    """`as_batch`, or its transpose if that spares a copy."""
    return as_batch(A if A.stride(-1) == 1 else A.mT)


def launch(kernel: Kernel, inputs: Arrays, options: tuple, shape: torch.Size, *, products: float) -> Tensor:
    """Run a kernel that writes one matrix for each of the batch, in about the time of so many `products`."""
    count, n = len(inputs[0]), shape[-1]
    out = np.empty((count, n, n), inputs[0].dtype)
    kernel(workers_for(count, n, products), inputs, options, (out,))
    return torch.from_numpy(out.reshape(shape))


def workers_for(count: int, n: int, products: float) -> int:
    return count_workers(count, count * products * (0.03 + n * n * (n + 30) * 1e-5))


@inline
def padded(n: int, like: Any) -> Array:
    """Zeros for an n×n matrix, in whole vectors each way."""
    size = -(-n // WIDTH) * WIDTH
    return zeros((size, size), like)


@intrinsic
def borrowed(typing: Any, array: Any) -> Any:
    """An argument, whose slices then count no references. Counting takes longer than a small product."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), emit


@intrinsic
def in_lanes(typing: Any, array: Any) -> Any:
    """View a contiguous array's last axis as whole vectors. The view does not keep the array alive."""
    kind = types.Array(Lanes(array.dtype), array.ndim, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, view = context.make_array(array)(context, builder, values[0]), context.make_array(kind)
        shape, strides = (
            [builder.extract_value(part, axis) for axis in range(array.ndim)]
            for part in (source.shape, source.strides)
        )
        view, width = view(context, builder), shape[-1].type(WIDTH)
        shape[-1], strides[-1] = builder.udiv(shape[-1], width), builder.mul(strides[-1], width)
        data = builder.bitcast(source.data, view.data.type)
        return populate_array(view, data, shape, strides, strides[-1], meminfo=None)._getvalue()

    return kind(array), emit


@inline
def columns_of(block: int, like: Vector) -> Vector:
    return lane_numbers(like) + block * WIDTH


@inline
def combine_rows(matrix: Array, weights: Array, block: int, stop: int) -> Vector:
    """One vector of Σ weights[i] · matrix[i] over i < stop. The next three weights must be 0."""
    rows = in_lanes(matrix)
    p = q = r = s = constant(matrix, 0)  # four sums at once hide each other's latency
    for four in range((stop + 3) >> 2):
        i = max(4 * four, 0)  # lets the compiler drop its test for negative indices
        p, q = p + rows[i, block] * weights[i], q + rows[i + 1, block] * weights[i + 1]
        r, s = r + rows[i + 2, block] * weights[i + 2], s + rows[i + 3, block] * weights[i + 3]
    return (p + q) + (r + s)


@helper
def scale(out: Array, a: Array, n: int, factor: float) -> None:
    """This and `inner_product` take the first n rows of padded matrices."""
    source, target = in_lanes(a), in_lanes(out)
    for i in range(n):
        for b in range(source.shape[1]):
            target[i, b] = source[i, b] * factor


@helper
def inner_product(a: Array, other: Array, n: int) -> float:
    left, right, result = in_lanes(a), in_lanes(other), 0.0
    for b in range(left.shape[1]):
        sums = constant(a, 0)
        for i in range(n):
            sums += left[i, b] * right[i, b]
        result += total(sums)
    return result


@helper
def symmetrise(out: Array, A: Array, slack: float) -> float:
    """Write A's symmetric part, and return its largest entry, or NaN unless `symmetrised` would accept A."""
    largest = worst = probe = A.dtype.type(0)
    half = A.dtype.type(0.5)
    for i in range(len(A)):
        for j in range(i + 1):
            skew = A[i, j] - A[j, i]
            out[i, j] = out[j, i] = entry = A[i, j] - half * skew
            largest, worst, probe = max(largest, abs(entry)), max(worst, abs(skew)), probe + skew
    return largest if probe - probe == 0 and worst <= slack * largest else np.nan


@helper
def is_graded(A: Array) -> bool:
    least = most = A[0, 0]
    for i in range(len(A)):
        least, most = min(least, A[i, i]), max(most, A[i, i])
    return A.itemsize == 4 and most > GRADED * least >= 0


@helper
def symmetric_part(out: Array, A: Array, n: int, factor: float) -> None:
    half = A.dtype.type(factor / 2)
    for i in range(n):
        for j in range(i + 1):
            out[i, j] = out[j, i] = (A[i, j] + A[j, i]) * half

"""Transposes a matrix in SIMD registers, eight rows by eight columns at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._core.launcher import helper
from ..._core.simd import Array


@intrinsic
def _tile(typing: Any, out: Any, a: Any, i: Any, j: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (i, j), vector = values[2:], ir.VectorType(context.get_value_type(a.dtype), 8)

        def at(which: int, row: Any, offset: int, column: Any) -> Any:
            kind, indices = signature.args[which], [builder.add(row, row.type(offset)), column]
            array = context.make_array(kind)(context, builder, values[which])
            return builder.bitcast(
                cgutils.get_item_pointer(context, builder, kind, array, indices), vector.as_pointer()
            )

        halves = [
            ir.VectorType(cgutils.int32_t, 8)([k + m for k in range(h, h + 4) for m in (0, 8)])
            for h in (0, 4)
        ]
        rows = [builder.load(at(1, i, k, j), align=1) for k in range(8)]
        for _ in range(3):  # three perfect shuffles swap the three bits of a row with those of a column
            rows = [builder.shuffle_vector(rows[k], rows[k + 4], half) for k in range(4) for half in halves]
        for k, row in enumerate(rows):
            builder.store(row, at(0, j, k, i), align=1)

    return types.void(out, a, types.intp, types.intp), emit


@helper
def transpose(out: Array, a: Array, m: int, n: int) -> None:
    """Of the m×n corner of `a`. Both arrays' rows must be contiguous."""
    if m < 8 or n < 8:
        for i in range(m):
            for j in range(n):
                out[j, i] = a[i, j]
    else:
        for i in range(0, m, 8):
            for j in range(0, n, 8):
                _tile(out, a, min(i, m - 8), min(j, n - 8))  # the last tiles overlap their neighbours

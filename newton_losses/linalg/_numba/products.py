"""The product of two small matrices, without the microseconds that a call of BLAS takes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from ..._core.launcher import helper, inline
from ..._core.simd import Array

_ROWS = 8  # this many sums at once hide each other's latency
# The bytes in a tile's row: one register, or two where there are enough of them.
_NARROW, _WIDE = (64, 128) if "+avx512f" in get_host_cpu_features() else (32, 32)


def _tile(size: int) -> Any:
    """Writes `_ROWS` rows of `size` bytes, from row i and column j. Nothing outside m×n is touched."""

    @intrinsic
    def tile(
        typing: Any, out: Any, a: Any, b: Any, add: Any, m: Any, n: Any, depth: Any, i: Any, j: Any
    ) -> Any:
        bits = out.dtype.bitwidth
        width = 8 * size // bits

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            add, m, n, depth, i, j = values[3:]
            vector = ir.VectorType(context.get_value_type(out.dtype), width)

            def at(which: int, row: Any, column: Any) -> Any:
                kind = signature.args[which]
                array = context.make_array(kind)(context, builder, values[which])
                return cgutils.get_item_pointer(context, builder, kind, array, [row, column])

            def spread(x: Any) -> Any:
                blank = ir.VectorType(x.type, width)(ir.Undefined)
                first = builder.insert_element(blank, x, cgutils.int32_t(0))
                return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, width)(None))

            def call(name: str, result: Any, *args: Any) -> Any:
                kind = ir.FunctionType(result, [x.type for x in args])
                function = cgutils.get_or_insert_function(
                    builder.module, kind, f"llvm.{name}.v{width}f{bits}.p0"
                )
                return builder.call(function, args)

            def load(pointer: Any, mask: Any) -> Any:
                pointer = builder.bitcast(pointer, vector.as_pointer())
                return call("masked.load", vector, pointer, alignment, mask, vector(None))

            alignment, last = cgutils.int32_t(bits // 8), builder.sub(m, m.type(1))
            numbers = ir.VectorType(cgutils.int32_t, width)(list(range(width)))
            inside = builder.icmp_signed(
                "<", numbers, spread(builder.trunc(builder.sub(n, j), cgutils.int32_t))
            )
            rows = [builder.add(i, i.type(offset)) for offset in range(_ROWS)]
            rows = [builder.select(builder.icmp_signed("<", row, m), row, last) for row in rows]
            kept = builder.and_(inside, spread(add))
            sums = [cgutils.alloca_once_value(builder, load(at(0, row, j), kept)) for row in rows]
            with cgutils.for_range(builder, depth) as loop:
                right = load(at(2, loop.index, j), inside)
                for row, total in zip(rows, sums, strict=True):
                    term = builder.fmul(
                        spread(builder.load(at(1, row, loop.index))), right, flags=("contract",)
                    )
                    builder.store(builder.fadd(builder.load(total), term, flags=("contract",)), total)
            for row, total in zip(rows, sums, strict=True):
                pointer = builder.bitcast(at(0, row, j), vector.as_pointer())
                call("masked.store", ir.VoidType(), builder.load(total), pointer, alignment, inside)

        return types.void(out, a, b, types.boolean, *[types.intp] * 5), emit

    return tile


_narrow_tile, _wide_tile = _tile(_NARROW), _tile(_WIDE)


@helper
def multiply_corners(out: Array, a: Array, b: Array, m: int, depth: int, n: int, add: bool) -> None:
    """Set or `add` to `out` the product of m×depth and depth×n. Only `a` may have gaps within a row."""
    j = 0
    while j < n:
        is_wide = (n - j) * out.itemsize > _NARROW
        for i in range(0, m, _ROWS):
            if is_wide:
                _wide_tile(out, a, b, add, m, n, depth, i, j)
            else:
                _narrow_tile(out, a, b, add, m, n, depth, i, j)
        j += _WIDE // 4 if out.itemsize == 4 else _WIDE // 8


@inline
def multiply(out: Array, a: Array, b: Array, n: int, add: bool) -> None:
    multiply_corners(out, a, b, n, n, n, add)

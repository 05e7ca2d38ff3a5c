"""Sorts integers inside a kernel, with a bitonic network on lanes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..launcher import borrowing
from . import Array
from .dual import as_lanes
from .lanes import WIDTH

_LARGEST = 2**63 - 1


def _shuffle(builder: Any, a: Any, b: Any, sources: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, WIDTH)(sources))


def _low_and_high(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    in_order = builder.icmp_signed("<", a, b)
    return builder.select(in_order, a, b), builder.select(in_order, b, a)


def _within_vector(*layers: int) -> Any:
    """A network in whose layers lane i meets lane i ^ layer, and the lower lane gets the lower number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = values[0]
        for layer in layers:
            low, high = _low_and_high(builder, x, _shuffle(builder, x, x, [i ^ layer for i in range(WIDTH)]))
            x = _shuffle(builder, low, high, [i if i < i ^ layer else i + WIDTH for i in range(WIDTH)])
        return x

    return intrinsic(lambda typing, x: (x(x), emit))


_sort_lanes, _merge_lanes = _within_vector(1, 3, 1, 7, 2, 1), _within_vector(4, 2, 1)


@intrinsic
def _reverse(typing: Any, x: Any) -> Any:
    backwards = [*range(WIDTH)][::-1]
    return x(x), lambda context, builder, _, values: _shuffle(builder, values[0], values[0], backwards)


@intrinsic
def _exchange(typing: Any, a: Any, b: Any) -> Any:
    pair = types.UniTuple(a, 2)
    return pair(a, b), lambda context, builder, _, values: cgutils.pack_array(
        builder, _low_and_high(builder, *values)
    )


@borrowing
def sort(keys: Array, count: int) -> None:
    """The first `count` of these int64. It overwrites the rest of their last vector."""
    size = (count + WIDTH - 1) // WIDTH
    for j in range(count, size * WIDTH):
        keys[j] = _LARGEST
    vectors, run = as_lanes(keys), 1
    for v in range(size):
        vectors[v] = _sort_lanes(vectors[v])
    while run < size:  # merge pairs of sorted runs. Vectors past the end would be the largest, and stay put
        for middle in range(run, size, 2 * run):
            stop, distance = min(middle + run, size), run // 2
            for high in range(max(middle, 0), stop):
                low = max(2 * middle - 1 - high, 0)
                vectors[low], vectors[high] = _exchange(vectors[low], _reverse(vectors[high]))
            while distance:
                for first in range(middle - run + distance, stop, 2 * distance):
                    lows, highs = vectors[first - distance :], vectors[first:]
                    for v in range(min(distance, stop - first)):
                        lows[v], highs[v] = _exchange(lows[v], highs[v])
                distance //= 2
            for v in range(max(middle - run, 0), stop):
                vectors[v] = _merge_lanes(vectors[v])
        run *= 2

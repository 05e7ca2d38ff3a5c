"""A Numba type for eight numbers in SIMD registers, which kernels use as if it were one number.

The loops over wires and arcs are too short and too indirect for LLVM to vectorise unaided.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import _empty_nd_impl

from ..launcher import inline
from . import Vector

WIDTH = 8


class Lanes(types.Type):
    """Arithmetic and comparisons act on each lane. A scalar operand takes the lanes' precision."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"{type(self).__name__}({dtype})")


@register_model(Lanes)
class LanesModel(models.PrimitiveModel):
    """Stored as a packed struct, so that arrays of lanes need no more alignment than Numba gives."""

    def __init__(self, manager: Any, lanes: Lanes) -> None:
        vector = ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH)
        super().__init__(manager, lanes, vector if type(lanes) is Lanes else ir.ArrayType(vector, 2))

    def get_data_type(self) -> Any:
        return ir.LiteralStructType([self.be_type], packed=True)

    def as_data(self, builder: Any, value: Any) -> Any:
        return builder.insert_value(self.get_data_type()(ir.Undefined), value, 0)

    def from_data(self, builder: Any, value: Any) -> Any:
        return builder.extract_value(value, 0)


def parts(builder: Any, x: Any) -> list[Any]:
    """The LLVM vectors of a value: itself if it is plain, and two if it is a `Pair`."""
    return [x] if isinstance(x.type, ir.VectorType) else cgutils.unpack_tuple(builder, x)


def assemble(builder: Any, vectors: Sequence[Any]) -> Any:
    return vectors[0] if len(vectors) == 1 else cgutils.pack_array(builder, vectors)


def broadcast(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    if isinstance(source, Lanes):
        return value
    blank = context.get_value_type(lanes)(ir.Undefined)
    scalar = context.cast(builder, value, source, lanes.dtype)
    first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, WIDTH)(None))


def _lanes_among(*operands: Any) -> Lanes | None:
    kinds = {kind for kind in operands if not isinstance(kind, types.Number)}
    return kinds.pop() if len(kinds) == 1 and type(next(iter(kinds))) is Lanes else None


def _define(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """Teach Numba a function of two operands, at least one of them lanes."""

    def result(a: Any, b: Any) -> Lanes | None:
        lanes = _lanes_among(a, b)
        return Lanes(types.boolean) if lanes and compares else lanes

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes: Any = _lanes_among(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(broadcast(context, builder, value, kind, lanes) for value, kind in pairs))

    type_callable(function)(lambda context: result)
    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_function, partial(getattr(ir.IRBuilder, _instruction), flags=("contract",)))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), lambda builder, a, b, by=_symbol: builder.fcmp_ordered(by, a, b), True)
_define(operator.and_, lambda builder, a, b: builder.and_(a, b))
_define(operator.or_, lambda builder, a, b: builder.or_(a, b))
# Both return their first operand if it is NaN.
_define(np.minimum, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_define(np.maximum, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


def lanewise(emit: Callable[[Any, Any, np.finfo], Any]) -> Any:
    """Make a function from lanes to lanes out of `emit(builder, value, finfo)`, which writes its LLVM."""

    def typer(typing: Any, x: Any) -> Any:
        return x(x), lambda context, builder, _, values: emit(builder, values[0], np.finfo(x.dtype.name))

    return intrinsic(typer)


def llvm_function(name: str) -> Any:
    def emit(builder: Any, x: Any, info: np.finfo) -> Any:
        kind = ir.FunctionType(x.type, [x.type])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f{info.bits}")
        return builder.call(function, [x])

    return lanewise(emit)


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `condition` holds, and `b` in the others. One of them may be a scalar."""
    lanes: Any = a if isinstance(a, Lanes) else b

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, y = (
            broadcast(context, builder, values[1], a, lanes),
            broadcast(context, builder, values[2], b, lanes),
        )
        choices = zip(parts(builder, x), parts(builder, y), strict=True)
        return assemble(builder, [builder.select(values[0], *choice) for choice in choices])

    return lanes(condition, a, b), emit


@intrinsic
def constant(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, like the elements of the array `like`, or in their precision if scalar."""
    lanes = like.dtype if isinstance(like.dtype, Lanes) else Lanes(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = broadcast(context, builder, values[1], value, Lanes(lanes.dtype))
        return assemble(builder, [vector] if type(lanes) is Lanes else [vector, vector.type(None)])

    return lanes(like, value), emit


@intrinsic
def is_zero(typing: Any, x: Any) -> Any:
    """Whether every part of every lane is 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = [builder.fcmp_unordered("!=", part, part.type(None)) for part in parts(builder, values[0])]
        return cgutils.is_null(builder, builder.bitcast(reduce(builder.or_, flags), ir.IntType(WIDTH)))

    return types.boolean(x), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c of three numbers, in one instruction where there is one, as lanes have it anyway."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(builder.fmul(*values[:2], flags=("contract",)), values[2], flags=("contract",))

    return a(a, a, a), emit


@intrinsic
def lane(typing: Any, x: Any, index: Any) -> Any:
    return x.dtype(x, types.intp), lambda context, builder, _, values: builder.extract_element(*values)


lane_numbers = lanewise(lambda builder, x, info: x.type([float(index) for index in range(WIDTH)]))


@inline
def with_lane(x: Vector, index: int, value: float) -> Vector:
    """A copy of `x` with `value` in one lane."""
    return where(lane_numbers(x) == index, value, x)


def _allocate(shape: Any, like: Any, *, zeroed: bool) -> Any:
    """An array whose elements have the type of `like`. It compiles far sooner than `np.zeros`."""
    sizes = types.UniTuple(types.intp, len(shape)) if isinstance(shape, types.BaseTuple) else types.intp
    kind = types.Array(types.unliteral(like), getattr(sizes, "count", 1), "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        extents = values[:1] if sizes == types.intp else cgutils.unpack_tuple(builder, values[0])
        aligned = copy.copy(context)  # Numba's 32 bytes can leave every float64 vector across two cache lines
        aligned.get_preferred_array_alignment = lambda _: 64
        array = _empty_nd_impl(aligned, builder, kind, list(extents))
        if zeroed:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()

    return kind(sizes, like), emit


zeros = intrinsic(lambda typing, shape, like: _allocate(shape, like, zeroed=True))
empty = intrinsic(lambda typing, shape, like: _allocate(shape, like, zeroed=False))

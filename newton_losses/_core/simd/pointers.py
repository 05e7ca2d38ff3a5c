"""Reads ordinary arrays as lanes: plain ones if the shape is (n, WIDTH), dual ones if it is (n, 2, WIDTH)."""

import operator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.models import PointerModel
from numba.extending import intrinsic, lower_builtin, register_model

from .dual import Dual
from .lanes import WIDTH, Lanes, assemble, broadcast, parts


class _Pointer(types.CPointer):
    """Numba's own pointers skip the conversion between a type's stored form and its value."""


register_model(_Pointer)(PointerModel)


@lower_builtin(operator.getitem, _Pointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, builder.gep(args[0], [args[1]]))


@lower_builtin(operator.setitem, _Pointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    context.pack_value(builder, signature.args[2], args[2], builder.gep(args[0], [args[1]]))


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """Index a contiguous array without reference counts: as lanes, unless it has one axis.

    The pointer does not keep the array alive, so take it from an argument and never from a local.
    """
    item = array.dtype if array.ndim == 1 else (Dual if array.ndim == 3 else Lanes)(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.bitcast(data, context.get_value_type(signature.return_type))

    return _Pointer(item)(array), emit


@intrinsic
def constant(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane and no slope, of the kind that the pointer `like` points to."""
    lanes = like.dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = broadcast(context, builder, args[1], value, Lanes(lanes.dtype))
        return assemble(builder, [vector, vector.type(None)] if isinstance(lanes, Dual) else [vector])

    return lanes(like, value), emit


@intrinsic
def is_zero(typing: Any, x: Any) -> Any:
    """Whether every value and slope is 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = [builder.fcmp_unordered("!=", part, part.type(None)) for part in parts(builder, args[0])]
        return cgutils.is_null(builder, builder.bitcast(reduce(builder.or_, flags), ir.IntType(WIDTH)))

    return types.boolean(x), emit

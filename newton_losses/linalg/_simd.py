"""A SIMD vector type for Numba, which does not vectorise short, branching loops by itself.

Numba's cache does not notice edits to this file: clear `__pycache__` after one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8


class _Lanes(types.Type):
    """LANES floats in vector registers, with +, −, * and /. Arrays hold them along their last axis."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Any) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _define(function: Callable[..., Any], arity: int, emit: Callable[..., Any]) -> None:
    def result(*operands: Any) -> Any:
        return operands[0] if all(isinstance(x, _Lanes) for x in operands) else None

    type_callable(function)(lambda _: (lambda a: result(a)) if arity == 1 else (lambda a, b: result(a, b)))
    lower_builtin(function, *[_Lanes] * arity)(lambda _, builder, __, args: emit(builder, *args))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *args: Any) -> Any:
        vector = args[0].type
        symbol = f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}"
        signature = ir.FunctionType(vector, [vector] * len(args))
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), args)

    return emit


_define(operator.add, 2, ir.IRBuilder.fadd)
_define(operator.sub, 2, ir.IRBuilder.fsub)
_define(operator.mul, 2, ir.IRBuilder.fmul)
_define(operator.truediv, 2, ir.IRBuilder.fdiv)
_define(math.copysign, 2, _llvm("copysign"))
_define(math.sqrt, 1, _llvm("sqrt"))
_define(math.fabs, 1, _llvm("fabs"))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    vector = context.get_value_type(_Lanes(kind.dtype))
    offset = builder.add(builder.mul(args[1], builder.extract_value(array.shape, 1)), args[2])
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [offset])


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """array[i, j, :] of a contiguous array."""
    signature = _Lanes(array.dtype)(array, types.intp, types.intp)
    return signature, lambda context, builder, *call: builder.load(_address(context, builder, *call), align=4)


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, types.intp, value), emit


@intrinsic
def if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a > b, else `otherwise`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return a(a, b, then, otherwise), emit

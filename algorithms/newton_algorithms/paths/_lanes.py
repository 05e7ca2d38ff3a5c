"""A Numba type that holds one number from each of eight problems, so that one instruction serves them all.

An array of shape (n, WIDTH) holds n plain values. One of shape (n, 2, WIDTH) holds dual numbers: values and
their slopes along a direction. So one kernel source gives both gradients and Hessian-vector products.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

WIDTH = 8

# By bit width: mantissa bits, exponent bias, terms of exp's series, and the x beyond which exp(-x) is
# taken as 0, long before products of such weights become slow subnormal numbers.
_FORMATS = {32: (23, 127, 7, 30.0), 64: (52, 1023, 13, 120.0)}


class Lanes(types.Type):
    def __init__(self, bits: int, dual: bool) -> None:
        self.bits, self.dual = bits, dual
        self.vector = ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), WIDTH)
        super().__init__(f"Lanes{bits}{'dual' if dual else ''}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        # Packed, or loads would assume an alignment that NumPy does not give.
        super().__init__(manager, kind, ir.LiteralStructType([kind.vector] * (1 + kind.dual), packed=True))


class _Emitter:
    """Writes the LLVM instructions for one kind of `Lanes`. A number is a list: [value] or [value, slope]."""

    def __init__(self, builder: Any, kind: Lanes) -> None:
        self.builder, self.kind = builder, kind

    def add(self, a: list, b: list) -> list:
        return [self.builder.fadd(x, y, flags=["contract"]) for x, y in zip(a, b, strict=True)]

    def subtract(self, a: list, b: list) -> list:
        return [self.builder.fsub(x, y, flags=["contract"]) for x, y in zip(a, b, strict=True)]

    def multiply(self, a: list, b: list) -> list:
        value, *slope = self._scale(a, b[0])
        return [value, *self.add(slope, self._scale(b[1:], a[0]))]

    def divide(self, a: list, b: list) -> list:
        value = self.builder.fdiv(a[0], b[0])
        return [value, *(self.builder.fdiv(x, b[0]) for x in self.subtract(a[1:], self._scale(b[1:], value)))]

    def if_less(self, a: list, b: list, then: list, otherwise: list) -> list:
        less = self.builder.fcmp_ordered("<", a[0], b[0])
        return [self.builder.select(less, x, y) for x, y in zip(then, otherwise, strict=True)]

    def decay(self, x: list) -> list:
        """exp(-x) = 2ᵏ exp(r) for x ≥ 0. Adding `shift` rounds k and leaves it in the mantissa's low bits."""
        mantissa, bias, terms, cutoff = _FORMATS[self.kind.bits]
        shift = [self._constant(1.5 * 2**mantissa + bias)]
        shifted = self.subtract(shift, self._scale(x[:1], self._constant(1 / math.log(2))))
        r = self.subtract(self._scale(self.subtract(shift, shifted), self._constant(math.log(2))), x[:1])
        series = [self._constant(1 / math.factorial(terms - 1))]
        for power in reversed(range(terms - 1)):
            series = self.add(self._scale(series, r[0]), [self._constant(1 / math.factorial(power))])
        integers = ir.VectorType(ir.IntType(self.kind.bits), WIDTH)
        scale = self.builder.shl(self.builder.bitcast(shifted[0], integers), integers([mantissa] * WIDTH))
        value = self._scale(series, self.builder.bitcast(scale, self.kind.vector))
        value = self.if_less(x, [self._constant(cutoff)], value, [self._constant(0.0)])
        return value + [self.builder.fneg(slope) for slope in self._scale(x[1:], value[0])]

    def broadcast(self, scalar: Any) -> list:
        first = self.builder.insert_element(self.kind.vector(ir.Undefined), scalar, ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), WIDTH)([0] * WIDTH)
        return [self.builder.shuffle_vector(first, first, everywhere)] + [
            self._constant(0.0)
        ] * self.kind.dual

    def _scale(self, a: list, factor: Any) -> list:
        return [self.builder.fmul(x, factor, flags=["contract"]) for x in a]

    def _constant(self, value: float) -> Any:
        return self.kind.vector([value] * WIDTH)


def _define(function: Any, emit: Callable[..., list], arity: int) -> None:
    """Teach Numba `function` on `Lanes`."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            return kinds[0](*kinds) if all(isinstance(kind, Lanes) for kind in kinds) else None

    @lower_builtin(function, *[Lanes] * arity)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = [cgutils.unpack_tuple(builder, arg) for arg in args]
        parts = emit(_Emitter(builder, signature.return_type), *numbers)
        return _join(context, builder, signature.return_type, parts)


def _join(context: Any, builder: Any, kind: Lanes, parts: list) -> Any:
    joined = context.get_value_type(kind)(ir.Undefined)
    for index, part in enumerate(parts):
        joined = builder.insert_value(joined, part, index)
    return joined


def decay(x: Any) -> Any:
    """exp(-x) for x ≥ 0, in kernels only."""


def if_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, in kernels only."""


_define(decay, _Emitter.decay, 1)
_define(if_less, _Emitter.if_less, 4)
for _symbols, _emit in (
    ((operator.add, operator.iadd), _Emitter.add),
    ((operator.sub, operator.isub), _Emitter.subtract),
    ((operator.mul,), _Emitter.multiply),
    ((operator.truediv,), _Emitter.divide),
):
    for _symbol in _symbols:
        _define(_symbol, _emit, 2)


@intrinsic
def pointer(typing_context: Any, array: Any) -> Any:
    """Index a contiguous array without reference counts: as `Lanes`, unless it has one axis.

    The pointer does not keep the array alive, so take it from an argument and never from a local.
    """
    item = array.dtype if array.ndim == 1 else Lanes(array.dtype.bitwidth, array.ndim == 3)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.bitcast(data, context.get_value_type(signature.return_type))

    return types.CPointer(item)(array), lower


@intrinsic
def constant(typing_context: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, of the kind that the pointer `like` points to."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.cast(builder, args[1], value, getattr(types, f"float{like.dtype.bits}"))
        return _join(context, builder, like.dtype, _Emitter(builder, like.dtype).broadcast(scalar))

    return like.dtype(like, value), lower


@intrinsic
def is_zero(typing_context: Any, x: Any) -> Any:
    """Whether every value and slope is 0."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.IntType(WIDTH)(0)
        for part in cgutils.unpack_tuple(builder, args[0]):
            nonzero = builder.fcmp_unordered("!=", part, x.vector([0.0] * WIDTH))
            lanes = builder.or_(lanes, builder.bitcast(nonzero, lanes.type))
        return builder.icmp_unsigned("==", lanes, lanes.type(0))

    return types.boolean(x), lower

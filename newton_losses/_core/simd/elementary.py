"""Elementary functions of lanes. The C library's take one number at a time."""

from typing import Any

import numpy as np
from llvmlite import ir

from ..launcher import inline
from . import Vector
from .lanes import WIDTH, lane, lanewise, llvm_function, where
from .polynomials import ARCTAN_RATIO, ERFCX_PIVOT, ERFCX_RATIO, EXPM1_RATIO, LN2, Polynomial

absolute, log, rint, sqrt = map(llvm_function, ("fabs", "log", "rint", "sqrt"))
largest = lanewise(lambda builder, x, info: x.type(float(info.max)))
epsilon = lanewise(lambda builder, x, info: x.type(float(info.eps)))
# Sums of products keep their precision down to here, although their smallest terms have underflowed.
smallest_exact = lanewise(lambda builder, x, info: x.type(float(info.tiny / info.eps)))
_bias = lanewise(lambda builder, x, info: x.type(float(info.maxexp - 1)))
# Adding this rounds a small number, and leaves it in the lowest bits.
_rounder = lanewise(lambda builder, x, info: x.type(2.0**info.nmant))


def _integers(info: np.finfo) -> Any:
    return ir.VectorType(ir.IntType(info.bits), WIDTH)


@lanewise
def _low_bits_as_exponent(builder: Any, x: Any, info: np.finfo) -> Any:
    bits = builder.bitcast(x, _integers(info))
    return builder.bitcast(builder.shl(bits, bits.type(info.nmant)), x.type)


@lanewise
def _exponent_bits(builder: Any, x: Any, info: np.finfo) -> Any:
    bits, offset = builder.bitcast(x, _integers(info)), x.type(2.0**info.nmant)
    bits = builder.or_(builder.lshr(bits, bits.type(info.nmant)), builder.bitcast(offset, bits.type))
    return builder.fsub(builder.bitcast(bits, x.type), offset)


def _evaluator(polynomial: Polynomial) -> Any:
    def emit(builder: Any, x: Any, info: np.finfo) -> Any:
        total, *lower = map(x.type, polynomial.coefficients(info.bits))
        for coefficient in lower:
            product = builder.fmul(total, x, flags=("contract",))
            total = builder.fadd(product, coefficient, flags=("contract",))
        return total

    return lanewise(emit)


_expm1_ratio, _arctan_ratio, _erfcx_ratio = map(_evaluator, (EXPM1_RATIO, ARCTAN_RATIO, ERFCX_RATIO))


@inline
def power_of_two(whole: Vector) -> Vector:
    """2 to a whole power, or 0 where that underflows."""
    return _low_bits_as_exponent(np.maximum(whole + _bias(whole), 0) + _rounder(whole))


@inline
def binary_exponent(x: Vector) -> Vector:
    return _exponent_bits(absolute(x)) - _bias(x)


@inline
def split_exp(x: Vector) -> tuple[Vector, Vector]:
    """eˣ as a factor near 1, and a whole power of two."""
    power = x * (1 / LN2)
    whole = rint(power)
    t = np.minimum(np.maximum(2 * (power - whole), -1), 1)  # a fused subtraction can leave more, for huge x
    return 1 + t * _expm1_ratio(t), whole


@inline
def unguarded_exp(x: Vector) -> Vector:
    """Faster than `exp`, but meaningless where that underflows."""
    shift = _rounder(x) + _bias(x)
    shifted = x * (1 / LN2) + shift
    t = 2 * (shift - shifted) + x * (2 / LN2)
    return (1 + t * _expm1_ratio(t)) * _low_bits_as_exponent(shifted)


@inline
def exp(x: Vector) -> Vector:
    factor, whole = split_exp(np.maximum(x, -1000))
    return factor * power_of_two(whole)


@inline
def exp_of_minus(x: Vector) -> Vector:
    """e⁻ˣ for x ≥ 0, in fewer steps than `exp`. At the bound the exponent's bits give 0."""
    return unguarded_exp(0 - np.minimum(x, _bias(x) * LN2))


@inline
def arctan(x: Vector) -> Vector:
    """For x in [0, 1]."""
    return x * _arctan_ratio(2 * x * x - 1)


@inline
def erfcx(x: Vector) -> Vector:
    """exp(x²)·erfc(x), for x ≥ 0."""
    inverse = 1 / (x + ERFCX_PIVOT)
    return _erfcx_ratio((x - ERFCX_PIVOT) * inverse) * inverse


@inline
def negative_log(log_p: Vector, complement: Vector) -> Vector:
    """−log p, taken from 1 − p where p is so near 1 that `log_p` has lost its digits."""
    t = complement / (2 - complement)
    s = t * t
    return where(complement < 0.02, 2 * t * (1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7)))), 0 - log_p)


@inline
def total(x: Vector) -> float:
    """The sum over the lanes, in float64."""
    result = 0.0
    for index in range(WIDTH):
        result += lane(x, index)
    return result


@inline
def least(x: Vector) -> float:
    """The minimum over the lanes."""
    result = lane(x, 0)
    for index in range(1, WIDTH):
        result = min(result, lane(x, index))
    return result

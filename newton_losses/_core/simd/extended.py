"""Lanes that cannot underflow: each float64 has a power of two of its own beside it.

Kernels hold probabilities in plain lanes or in these, by one source. The functions at the end take either.
"""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..launcher import inline
from . import Vector
from .elementary import LN2, binary_exponent, exp, log, power_of_two, smallest_exact, split_exp
from .lanes import Lanes, assemble, where
from .pairs import Pair, split

_ZERO_EXPONENT = -1e300


class Extended(Pair):
    """Eight factors, then their eight exponents."""


_join = Extended.joiner()


@inline
def _normalise(factor: Vector, exponent: Vector) -> Vector:
    shift = binary_exponent(factor)
    return _join(factor * power_of_two(0 - shift), where(factor == 0, _ZERO_EXPONENT, exponent + shift))


def _add(a: Vector, b: Vector) -> Vector:
    (x, i), (y, j) = split(a), split(b)
    top = np.maximum(i, j)
    return _normalise(x * power_of_two(i - top) + y * power_of_two(j - top), top)


def _subtract(a: Vector, b: Vector) -> Vector:
    y, j = split(b)
    return a + _join(0 - y, j)


def _multiply(a: Vector, b: Vector) -> Vector:
    (x, i), (y, j) = split(a), split(b)
    return _join(x * y, i + j)


def _divide(a: Vector, b: Vector) -> Vector:
    (x, i), (y, j) = split(a), split(b)
    return _join(x / y, i - j)


Extended.define(operator.add, _add)
Extended.define(operator.sub, _subtract)
Extended.define(operator.mul, _multiply)
Extended.define(operator.truediv, _divide)

# Plain lanes as the type of `like`, and back.
lift = Extended.either(lambda x, like: _normalise(x, x - x), lambda x, like: x)
plain = Extended.either(lambda x: split(x)[0] * power_of_two(np.minimum(split(x)[1], 1000)), lambda x: x)
exp_like = Extended.either(lambda x, like: _join(*split_exp(x)), lambda x, like: exp(x))
log_of = Extended.either(lambda x: log(split(x)[0]) + LN2 * split(x)[1], lambda x: log(x))
underflowed = Extended.either(lambda x: split(x)[0] == 0, lambda x: x < smallest_exact(x))


@intrinsic
def one_for(typing: Any, array: Any, extended: Any) -> Any:
    """Ones in the precision of `array`: plain lanes if `extended` is None, and extended ones otherwise."""
    is_plain = extended == types.none
    kind = Lanes(array.dtype) if is_plain else Extended(types.float64)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        vector = context.get_value_type(Lanes(kind.dtype))
        return assemble(builder, [vector(1.0)] if is_plain else [vector(1.0), vector(0.0)])

    return kind(array, extended), emit

"""Lanes that cannot underflow: each float64 has a power of two of its own beside it.

Kernels hold probabilities in plain lanes or in these, by one source. The functions at the end take either.
"""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..._lanes.elementary import (
    LN2,
    binary_exponent,
    exp,
    inline,
    log,
    power_of_two,
    smallest_exact,
    split_exp,
)
from ..._lanes.pairs import Pair, split
from ..._lanes.vector import Lanes, assemble, where

_ZERO_EXPONENT = -1e300


class Wide(Pair):
    """Eight factors, then their eight exponents."""


_join = Wide.joiner()


@inline
def _normalise(factor: Any, exponent: Any) -> Any:
    shift = binary_exponent(factor)
    return _join(factor * power_of_two(0 - shift), where(factor == 0, _ZERO_EXPONENT, exponent + shift))


def _add(a: Any, b: Any) -> Any:
    (x, i), (y, j) = split(a), split(b)
    top = np.maximum(i, j)
    return _normalise(x * power_of_two(i - top) + y * power_of_two(j - top), top)


def _subtract(a: Any, b: Any) -> Any:
    y, j = split(b)
    return a + _join(0 - y, j)


def _multiply(a: Any, b: Any) -> Any:
    (x, i), (y, j) = split(a), split(b)
    return _join(x * y, i + j)


def _divide(a: Any, b: Any) -> Any:
    (x, i), (y, j) = split(a), split(b)
    return _join(x / y, i - j)


Wide.define(operator.add, _add)
Wide.define(operator.sub, _subtract)
Wide.define(operator.mul, _multiply)
Wide.define(operator.truediv, _divide)

# Plain lanes as the type of `like`, and back.
lift = Wide.either(lambda x, like: _normalise(x, x - x), lambda x, like: x)
narrow = Wide.either(lambda x: split(x)[0] * power_of_two(np.minimum(split(x)[1], 1000)), lambda x: x)
exp_like = Wide.either(lambda x, like: _join(*split_exp(x)), lambda x, like: exp(x))
log_of = Wide.either(lambda x: log(split(x)[0]) + LN2 * split(x)[1], lambda x: log(x))
underflowed = Wide.either(lambda x: split(x)[0] == 0, lambda x: x < smallest_exact(x))


@intrinsic
def one_for(typing: Any, array: Any, wide: Any) -> Any:
    """Ones in the precision of `array`: plain lanes if `wide` is None, and wide ones otherwise."""
    is_plain = wide == types.none
    kind = Lanes(array.dtype) if is_plain else Wide(types.float64)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        vector = context.get_value_type(Lanes(kind.dtype))
        return assemble(builder, [vector(1.0)] if is_plain else [vector(1.0), vector(0.0)])

    return kind(array, wide), emit

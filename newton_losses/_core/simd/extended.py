"""Lanes that cannot underflow: each float64 has a power of two of its own beside it.

Kernels hold probabilities in plain lanes or in these, by one source. The functions at the end take either.
"""

import operator

import numpy as np
from numba import types

from ..launcher import inline
from . import Vector
from .elementary import binary_exponent, exp, log, power_of_two, smallest_exact, split_exp
from .lanes import where
from .pairs import Pair, either, split
from .polynomials import LN2

_ZERO_EXPONENT = -1e300


class Extended(Pair):
    """Eight factors, then their eight exponents."""


_join = Extended.joiner()


@inline
def _normalise(factor: Vector, exponent: Vector) -> Vector:
    shift = binary_exponent(factor)
    return _join(factor * power_of_two(0 - shift), where(factor == 0, _ZERO_EXPONENT, exponent + shift))


@inline
def _add(x: Vector, i: Vector, y: Vector, j: Vector) -> Vector:
    top = np.maximum(i, j)
    return _normalise(x * power_of_two(i - top) + y * power_of_two(j - top), top)


Extended.define(operator.add, lambda x, i, y, j: _add(x, i, y, j))
Extended.define(operator.sub, lambda x, i, y, j: _add(x, i, 0 - y, j))
Extended.define(operator.mul, lambda x, i, y, j: _join(x * y, i + j))
Extended.define(operator.truediv, lambda x, i, y, j: _join(x / y, i - j))

# Plain lanes as the type of `like`, and back.
lift = either(Extended, lambda x, like: _normalise(x, x - x), lambda x, like: x)
plain = either(Extended, lambda x: split(x)[0] * power_of_two(np.minimum(split(x)[1], 1000)), lambda x: x)
exp_like = either(Extended, lambda x, like: _join(*split_exp(x)), lambda x, like: exp(x))
log_of = either(Extended, lambda x: log(split(x)[0]) + LN2 * split(x)[1], lambda x: log(x))
underflowed = either(Extended, lambda x: split(x)[0] == 0, lambda x: x < smallest_exact(x))
# Ones, from plain zeros: extended if the flag is True, and plain if it is None.
one_like = either(types.Boolean, lambda zero, flag: _join(zero + 1, zero), lambda zero, flag: zero + 1)

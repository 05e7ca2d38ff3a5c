"""Lanes with a slope along one direction, so that one kernel source gives gradients and Hessian products."""

import operator

from ..launcher import inline
from . import Vector
from .elementary import unguarded_exp
from .lanes import lanewise, where
from .pairs import Pair, split


class Dual(Pair):
    """Eight values, then their eight slopes."""


_join = Dual.joiner()
# Weights end here, long before their products become slow subnormal numbers.
_cutoff = lanewise(lambda builder, x, info: x.type(30.0 if info.bits == 32 else 120.0))


def _add(a: Vector, b: Vector) -> Vector:
    (x, dx), (y, dy) = split(a), split(b)
    return _join(x + y, dx + dy)


def _subtract(a: Vector, b: Vector) -> Vector:
    (x, dx), (y, dy) = split(a), split(b)
    return _join(x - y, dx - dy)


def _multiply(a: Vector, b: Vector) -> Vector:
    (x, dx), (y, dy) = split(a), split(b)
    return _join(x * y, dx * y + dy * x)


def _divide(a: Vector, b: Vector) -> Vector:
    (x, dx), (y, dy) = split(a), split(b)
    return _join(x / y, (dx - dy * (x / y)) / y)


@inline
def _plain_decay(x: Vector) -> Vector:
    return where(x < _cutoff(x), unguarded_exp(-1 * x), 0)


def _dual_decay(a: Vector) -> Vector:
    x, dx = split(a)
    value = _plain_decay(x)
    return _join(value, 0 - dx * value)


Dual.define(operator.add, _add)
Dual.define(operator.iadd, _add)
Dual.define(operator.sub, _subtract)
Dual.define(operator.mul, _multiply)
Dual.define(operator.truediv, _divide)
Dual.define(operator.lt, lambda a, b: split(a)[0] < split(b)[0])

decay = Dual.either(_dual_decay, lambda x: _plain_decay(x))  # exp(−x), for x ≥ 0

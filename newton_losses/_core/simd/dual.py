"""Lanes with a slope along one direction, so that one kernel source gives gradients and Hessian products."""

import operator
from typing import Any

from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ..launcher import inline
from . import Vector
from .elementary import unguarded_exp
from .lanes import WIDTH, Lanes, lanewise, where
from .pairs import Pair, either, split


class Dual(Pair):
    """Eight values, then their eight slopes."""


_join = Dual.joiner()
# Weights end here, long before their products become slow subnormal numbers.
_cutoff = lanewise(lambda builder, x, info: x.type(30.0 if info.bits == 32 else 120.0))

for _add in (operator.add, operator.iadd):
    Dual.define(_add, lambda x, dx, y, dy: _join(x + y, dx + dy))
Dual.define(operator.sub, lambda x, dx, y, dy: _join(x - y, dx - dy))
Dual.define(operator.mul, lambda x, dx, y, dy: _join(x * y, dx * y + dy * x))
Dual.define(operator.truediv, lambda x, dx, y, dy: _join(x / y, (dx - dy * (x / y)) / y))
Dual.define(operator.lt, lambda x, dx, y, dy: x < y)


@inline
def _plain_decay(x: Vector) -> Vector:
    return where(x < _cutoff(x), unguarded_exp(-1 * x), 0)


def _dual_decay(a: Vector) -> Vector:
    x, dx = split(a)
    value = _plain_decay(x)
    return _join(value, 0 - dx * value)


decay = either(Dual, _dual_decay, lambda x: _plain_decay(x))  # exp(−x), for x ≥ 0


@intrinsic
def as_lanes(typing: Any, array: Any) -> Any:
    """View a contiguous argument as n lanes: plain if it is flat or (n, WIDTH), and dual if (n, 2, WIDTH)."""
    kind = types.Array((Dual if array.ndim == 3 else Lanes)(array.dtype), 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        view = context.make_array(kind)(context, builder)
        length, stride = builder.extract_value(source.shape, 0), builder.extract_value(source.strides, 0)
        if array.ndim == 1:
            length, stride = builder.udiv(length, length.type(WIDTH)), builder.mul(stride, stride.type(WIDTH))
        data = builder.bitcast(source.data, view.data.type)
        return populate_array(view, data, [length], [stride], stride, meminfo=None)._getvalue()

    return kind(array), emit

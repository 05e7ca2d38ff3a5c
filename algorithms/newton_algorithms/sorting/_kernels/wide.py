"""Lanes that cannot underflow: each float64 has a power of two of its own beside it.

Kernels hold probabilities in plain lanes or in these, by one source. The functions at the end take either.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_model

from .elementary import LN2, binary_exponent, exp, inline, log, power_of_two, smallest_exact, split_exp
from .lanes import WIDTH, Lanes, LanesModel, where

_ZERO_EXPONENT = -1e300


class Wide(Lanes):
    """Eight factors, then their eight exponents."""


register_model(Wide)(LanesModel)
_WIDE, _PLAIN = Wide(types.float64, 2 * WIDTH), Lanes(types.float64)


def _shuffle(builder: Any, a: Any, b: Any, picks: range) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, len(picks))(list(picks)))


@intrinsic
def _join(typing: Any, factor: Any, exponent: Any) -> Any:
    return _WIDE(_PLAIN, _PLAIN), lambda context, builder, _, x: _shuffle(
        builder, x[0], x[1], range(2 * WIDTH)
    )


@intrinsic
def _split(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [_shuffle(builder, values[0], values[0], range(at, at + WIDTH)) for at in (0, WIDTH)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_PLAIN, 2)(_WIDE), emit


@inline
def _normalise(factor: Any, exponent: Any) -> Any:
    shift = binary_exponent(factor)
    return _join(factor * power_of_two(0 - shift), where(factor == 0, _ZERO_EXPONENT, exponent + shift))


def _add(a: Any, b: Any) -> Any:
    (x, i), (y, j) = _split(a), _split(b)
    top = np.maximum(i, j)
    return _normalise(x * power_of_two(i - top) + y * power_of_two(j - top), top)


def _subtract(a: Any, b: Any) -> Any:
    y, j = _split(b)
    return a + _join(0 - y, j)


def _multiply(a: Any, b: Any) -> Any:
    (x, i), (y, j) = _split(a), _split(b)
    return _join(x * y, i + j)


def _divide(a: Any, b: Any) -> Any:
    (x, i), (y, j) = _split(a), _split(b)
    return _join(x / y, i - j)


def _define(function: Any, wide: Callable[..., Any], plain: Callable[..., Any] | None = None) -> None:
    """Choose an implementation by the type of the last argument."""
    register = overload(function, jit_options={"forceinline": True, "error_model": "numpy"}, strict=False)
    register(lambda *kinds: wide if kinds[-1] == _WIDE else plain)


def _either(wide: Callable[..., Any], plain: Callable[..., Any]) -> Any:
    def function(*args: Any) -> Any:
        raise NotImplementedError("only compiled code can call this")

    _define(function, wide, plain)
    return function


_define(operator.add, _add)
_define(operator.sub, _subtract)
_define(operator.mul, _multiply)
_define(operator.truediv, _divide)

# Plain lanes as the type of `like`, and back.
lift = _either(lambda x, like: _normalise(x, x - x), lambda x, like: x)
narrow = _either(lambda x: _split(x)[0] * power_of_two(np.minimum(_split(x)[1], 1000)), lambda x: x)
exp_like = _either(lambda x, like: _join(*split_exp(x)), lambda x, like: exp(x))
log_of = _either(lambda x: log(_split(x)[0]) + LN2 * _split(x)[1], lambda x: log(x))
underflowed = _either(lambda x: _split(x)[0] == 0, lambda x: x < smallest_exact(x))


@intrinsic
def one_for(typing: Any, array: Any, wide: Any) -> Any:
    """Ones in the precision of `array`: plain lanes if `wide` is None, and wide ones otherwise."""
    kind = Lanes(array.dtype) if wide == types.none else _WIDE
    ones = ([1.0] * WIDTH + [0.0] * WIDTH)[: kind.width]
    return kind(array, wide), lambda context, *_: context.get_value_type(kind)(ones)

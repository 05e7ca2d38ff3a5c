"""Numbers of two parts, which stand in for plain lanes so that one kernel source serves both."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.extending import intrinsic, overload, register_model

from ..launcher import inline
from .lanes import Lanes, LanesModel, assemble, parts

_overload = partial(overload, jit_options={"forceinline": True, "error_model": "numpy"}, strict=False)


class Pair(Lanes):
    """Eight first parts, then their eight second parts. Each subclass brings its own arithmetic."""

    def __init_subclass__(cls) -> None:
        register_model(cls)(LanesModel)

    @classmethod
    def joiner(cls) -> Any:
        """The function that makes such a number from its parts."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return assemble(builder, values)

        return intrinsic(lambda typing, first, second: (cls(first.dtype)(first, first), emit))

    @classmethod
    def define(cls, function: Any, formula: Callable[..., Any]) -> None:
        """Teach Numba a function of two such numbers, by a formula of their four parts."""
        compiled = inline(formula)
        by_parts = lambda a, b: compiled(*(split(a) + split(b)))  # noqa: E731
        _overload(function)(lambda *kinds: by_parts if isinstance(kinds[0], cls) else None)


def either(kind: type, if_so: Callable[..., Any], otherwise: Callable[..., Any]) -> Any:
    """A function that compiles to `if_so` where its last argument is of this kind."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only compiled code can call this")

    _overload(function)(lambda *kinds: if_so if isinstance(kinds[-1], kind) else otherwise)
    return function


@intrinsic
def split(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, parts(builder, values[0]))

    return types.UniTuple(Lanes(x.dtype), 2)(x), emit

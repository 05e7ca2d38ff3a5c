"""Numbers of two parts, which stand in for plain lanes so that one kernel source serves both."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic, overload, register_model

from .lanes import Lanes, LanesModel, assemble, parts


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
    def define(
        cls, function: Any, paired: Callable[..., Any], plain: Callable[..., Any] | None = None
    ) -> None:
        """Teach Numba `function`. The type of the last argument chooses the implementation."""
        register = overload(function, jit_options={"forceinline": True, "error_model": "numpy"}, strict=False)
        register(lambda *kinds: paired if isinstance(kinds[-1], cls) else plain)

    @classmethod
    def either(cls, paired: Callable[..., Any], plain: Callable[..., Any]) -> Any:
        """A new function, for such numbers and for plain lanes."""

        def function(*args: Any) -> Any:
            raise NotImplementedError("only compiled code can call this")

        cls.define(function, paired, plain)
        return function


@intrinsic
def split(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, parts(builder, values[0]))

    return types.UniTuple(Lanes(x.dtype), 2)(x), emit

"""The polynomials from which kernels build elementary functions, on a CPU and on a GPU alike."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import Array

LN2 = math.log(2)
ERFCX_PIVOT = 3.0


class Polynomial(NamedTuple):
    """Interpolates `function` on [−1, 1], at the degree listed for a float's bits."""

    function: Callable[[Any], Any]
    degrees: dict[int, int]

    def coefficients(self, bits: int) -> tuple[float, ...]:
        """The leading one first."""
        chebyshev = np.polynomial.chebyshev
        rising = chebyshev.cheb2poly(chebyshev.chebinterpolate(self.function, self.degrees[bits]))
        return tuple(rising[::-1].tolist())


def _scaled_erfcx(t: Array) -> Array:
    from scipy.special import erfcx

    x = ERFCX_PIVOT * (1 + t) / (1 - t)
    return erfcx(x) * (x + ERFCX_PIVOT)


def _odd_ratio(function: Callable[[Array], Array], top: float) -> Callable[[Array], Array]:
    """f(x)/x for |x| ≤ top, as a function of 2(x/top)² − 1."""
    return lambda t: function(x := top * np.sqrt((t + 1) / 2)) / x


EXPM1_RATIO = Polynomial(lambda t: np.expm1(t * LN2 / 2) / t, {32: 5, 64: 11})
ARCTAN_RATIO = Polynomial(_odd_ratio(np.arctan, 1), {32: 9, 64: 19})
ARTANH_RATIO = Polynomial(_odd_ratio(np.arctanh, 1 / 3), {32: 4, 64: 9})
ERFCX_RATIO = Polynomial(_scaled_erfcx, {32: 10, 64: 22})

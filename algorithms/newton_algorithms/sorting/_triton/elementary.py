"""Elementary functions of blocks. Those of `libdevice` do not run in Triton's interpreter."""

import triton
import triton.language as tl

from newton_losses._core.simd import polynomials

_ARCTAN_32, _ARCTAN_64, _ARTANH_32, _ARTANH_64, _ERFCX_32, _ERFCX_64 = (
    tl.constexpr(polynomial.coefficients(bits))
    for polynomial in (polynomials.ARCTAN_RATIO, polynomials.ARTANH_RATIO, polynomials.ERFCX_RATIO)
    for bits in (32, 64)
)
_ERFCX_PIVOT = tl.constexpr(polynomials.ERFCX_PIVOT)


@triton.constexpr_function
def _length(coefficients: tuple[float, ...]) -> int:
    return len(coefficients)


@triton.jit
def _horner(t: tl.tensor, SINGLE: tl.constexpr, DOUBLE: tl.constexpr) -> tl.tensor:
    coefficients: tl.constexpr = DOUBLE if t.dtype == tl.float64 else SINGLE
    total = t * coefficients[0] + coefficients[1]
    for i in tl.static_range(2, _length(coefficients)):
        total = total * t + coefficients[i]
    return total


@triton.jit
def arctan_ratio(x: tl.tensor) -> tl.tensor:
    """arctan(x)/x, for x in [0, 1]."""
    return _horner(2 * x * x - 1, _ARCTAN_32, _ARCTAN_64)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x in [−½, 1]."""
    z = x / (2 + x)
    return 2 * z * _horner(18 * z * z - 1, _ARTANH_32, _ARTANH_64)


@triton.jit
def erfcx(x: tl.tensor) -> tl.tensor:
    """exp(x²)·erfc(x), for x ≥ 0."""
    inverse = 1 / (x + _ERFCX_PIVOT)
    return _horner((x - _ERFCX_PIVOT) * inverse, _ERFCX_32, _ERFCX_64) * inverse

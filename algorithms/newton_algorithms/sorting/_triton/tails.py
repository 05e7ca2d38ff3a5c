"""The part that a comparator swaps between wires that are in order, and its derivatives."""

import math

import triton
import triton.language as tl

from .._methods import _distributions
from .elementary import arctan_ratio, erfcx, log1p

_PHI_OFFSET = tl.constexpr(_distributions.PHI_OFFSET)
_GAUSSIAN_LIMIT = tl.constexpr(_distributions.GAUSSIAN_LIMIT)
_LOGISTIC_LIMIT = tl.constexpr(_distributions.LOGISTIC_LIMIT)
_PI = tl.constexpr(math.pi)


@triton.jit
def _tail(v: tl.tensor, DISTRIBUTION: tl.constexpr) -> tl.tuple:
    """F(−v), its log, the hazard F′(v)/F(−v), and F″(v)/F′(v), for v ≥ 0."""
    if DISTRIBUTION == "cauchy":
        size = tl.maximum(v, 1)
        t = tl.minimum(v, 1) / size
        ratio, inverse = arctan_ratio(t) * (1 / _PI), 1 / (1 + t * t)
        scaled = tl.where(v > 1, ratio, 0.5 - t * ratio)
        tail, log_tail = scaled / size, tl.log(scaled) - tl.log(size)
        hazard, curvature = inverse * (1 / _PI) / (scaled * size), -2 * t * inverse
    elif DISTRIBUTION == "reciprocal":
        tail, log_tail = 1 / (2 + v), -tl.log(2 + v)
        hazard, curvature = tail, -2 * tail
    elif DISTRIBUTION == "optimal":
        size, scaled = tl.maximum(4 * v, 1), tl.maximum(0.5 - v, 0.25)
        tail, log_tail = scaled / size, tl.log(scaled) - tl.log(size)
        hazard, curvature = 1 / (scaled * size), tl.where(v > 0.25, -8 / size, 0)
    elif DISTRIBUTION == "gaussian":
        v = tl.minimum(v, _GAUSSIAN_LIMIT)
        scaled = 0.5 * erfcx(v * 0.5**0.5)
        tail, log_tail = scaled * tl.exp(-0.5 * v * v), tl.log(scaled) - 0.5 * v * v
        hazard, curvature = (2 * _PI) ** -0.5 / scaled, -v
    else:
        v = tl.minimum(v, _LOGISTIC_LIMIT)
        odds = tl.exp(-v)
        hazard = 1 / (1 + odds)
        tail, log_tail, curvature = odds * hazard, -v - log1p(odds), 1 - 2 * hazard
    return tail, log_tail, hazard, curvature


@triton.jit
def tail_at_distance(distance: tl.tensor, steepness: tl.tensor, DISTRIBUTION: tl.constexpr) -> tl.tuple:
    """As `_tail`, with the derivatives taken by the distance between the two wires' values."""
    if DISTRIBUTION == "logistic_phi":
        inverse = 1 / (distance + _PHI_OFFSET)
        shrink, ratio = tl.sqrt(tl.sqrt(inverse)), distance * inverse
        v, rate = distance * shrink * steepness, shrink * (1 - 0.25 * ratio) * steepness
        rate_curvature = tl.where(distance > 0, inverse * (0.3125 * ratio - 0.5) / (1 - 0.25 * ratio), 0)
    else:
        v, rate, rate_curvature = distance * steepness, steepness, 0
    tail, log_tail, hazard, curvature = _tail(v, DISTRIBUTION)
    return tail, log_tail, hazard * rate, curvature * rate + rate_curvature

"""The sweeps over a sorting network that all its kernels share. Each lane holds another list.

A comparator sees the gap d = b − a between its wires. It keeps the part α = F(d/τ) of each wire and swaps
the rest, for the values and for any column of numbers that travels with them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from newton_losses._core.launcher import count_workers, helper, inline
from newton_losses._core.simd import Array, Vector, Vectors
from newton_losses._core.simd.elementary import absolute, arctan, erfcx, largest, sqrt
from newton_losses._core.simd.extended import exp_like, lift, plain
from newton_losses._core.simd.lanes import WIDTH, where, zeros

from .._methods import Network
from .._methods._distributions import DISTRIBUTIONS, GAUSSIAN_LIMIT, LOGISTIC_LIMIT, PHI_OFFSET
from .._methods._wiring import comparator_table

CODES = {name: code for code, name in enumerate(DISTRIBUTIONS)}
_CAUCHY, _RECIPROCAL, _OPTIMAL = CODES["cauchy"], CODES["reciprocal"], CODES["optimal"]
_GAUSSIAN, _LOGISTIC_PHI = CODES["gaussian"], CODES["logistic_phi"]

# Columns of the wiring table, which has a row for each comparator.
LOW, HIGH, TOO_SHORT, FIRST, STOP = range(5)

# The wiring, the distribution's code, 1/τ, the limit on the scores, and True for extended exponents or None.
Options = tuple[Array, int, float, float, bool | None]


def plan(method: Network, x: Array, columns: int, extended: bool) -> tuple[int, Options]:
    wiring, blocks = comparator_table(method.name, x.shape[1]), -(-len(x) // WIDTH)
    workers = count_workers(blocks, blocks * len(wiring) * (0.02 + 0.004 * columns))
    limit = method.limit(torch.float32 if x.itemsize == 4 else torch.float64)
    return workers, (wiring, CODES[method.distribution], 1 / method.temperature, limit, extended or None)


class Tape(NamedTuple):
    """What each comparator did. Derivatives are by its gap."""

    keep: Vectors  # α
    swap: Vectors  # 1 − α
    slope: Vectors  # α′
    curvature: Vectors  # α″/α′
    slope_gap: Vectors  # α′·d
    adjoint: Vectors  # the derivative by α of whatever is being differentiated


@helper
def new_tape(size: int, zero: Vector, one: Vector) -> Tape:
    keep, swap, slope, adjoint = zeros(size, one), zeros(size, one), zeros(size, one), zeros(size, one)
    return Tape(keep, swap, slope, zeros(size, zero), zeros(size, zero), adjoint)


@inline
def _tail(distribution: int, v: Vector, one: Vector) -> tuple[Vector, Vector, Vector]:
    """F(−v), F′(v) and F″(v)/F′(v), for v ≥ 0."""
    if distribution == _CAUCHY:
        far = v > 1
        t = where(far, 1 / v, v)
        angle, inverse = arctan(t) * (1 / math.pi), 1 / (1 + t * t)
        tail, density = where(far, angle, 0.5 - angle), where(far, t * t, 1) * inverse * (1 / math.pi)
        return lift(tail, one), lift(density, one), -2 * t * inverse
    if distribution == _RECIPROCAL:
        tail = 1 / (2 + v)
        return lift(tail, one), lift(tail * tail, one), -2 * tail
    if distribution == _OPTIMAL:
        far, t = v > 0.25, 1 / v
        tail, density = where(far, t * 0.0625, 0.5 - v), where(far, t * t * 0.0625, 1)
        return lift(tail, one), lift(density, one), where(far, -2 * t, 0)
    if distribution == _GAUSSIAN:
        v = np.minimum(v, GAUSSIAN_LIMIT)
        gaussian = exp_like(-0.5 * v * v, one)
        return (
            gaussian * lift(0.5 * erfcx(v * 0.5**0.5), one),
            gaussian * lift(0 * v + math.tau**-0.5, one),
            0 - v,
        )
    odds = exp_like(0 - np.minimum(v, LOGISTIC_LIMIT), one)
    head = 1 / (1 + plain(odds))
    return odds * lift(head, one), odds * lift(head * head, one), 1 - 2 * head


@helper
def compare(values: Vectors, count: Vector, options: Options, tape: Tape, one: Vector) -> None:
    """Sort `values` in place and fill the tape. Comparators that a list is too short for keep everything."""
    (wiring, distribution, steepness, limit, _), zero = options, count * 0
    nothing = lift(zero, one)
    keep, swap, slope, curvature, slope_gap, adjoint = tape
    for w in range(len(values)):
        values[w] = np.minimum(np.maximum(values[w], -limit), limit)
    for c in range(len(wiring)):
        low, high = wiring[c, LOW], wiring[c, HIGH]
        a, b = values[low], values[high]
        gap = np.minimum(absolute(b - a), largest(zero))
        v, rate, rate_curvature = gap * steepness, zero + steepness, zero
        if distribution == _LOGISTIC_PHI:
            inverse = 1 / (gap + PHI_OFFSET)
            shrink, ratio = sqrt(sqrt(inverse)), gap * inverse
            v, rate = gap * shrink * steepness, shrink * (1 - 0.25 * ratio) * steepness
            rate_curvature = where(gap > 0, inverse * (0.3125 * ratio - 0.5) / (1 - 0.25 * ratio), 0)
        tail, density, density_curvature = _tail(distribution, np.minimum(v, largest(zero)), one)
        active, ordered = count > wiring[c, TOO_SHORT], b >= a
        head, sign = lift(1 - plain(tail), one), where(ordered, zero + 1, -1)
        keep[c] = where(active, where(ordered, head, tail), one)
        swap[c] = where(active, where(ordered, tail, head), nothing)
        slope[c] = where(active, density * lift(rate, one), nothing)
        curvature[c] = sign * (density_curvature * rate + rate_curvature)
        slope_gap[c] = sign * gap * plain(slope[c])
        adjoint[c] = nothing
        kept, swapped = plain(keep[c]), plain(swap[c])
        values[low], values[high] = kept * a + swapped * b, swapped * a + kept * b


@inline
def mix(column: Vectors, wiring: Array, tape: Tape, c: int) -> Vector:
    """Pass a column through comparator `c`, in either direction. Returns its difference before that."""
    low, high, keep, swap = wiring[c, LOW], wiring[c, HIGH], tape.keep[c], tape.swap[c]
    a, b = column[low], column[high]
    column[low], column[high] = keep * a + swap * b, swap * a + keep * b
    return a - b


@helper
def carry(column: Vectors, wiring: Array, tape: Tape, differences: Vectors) -> None:
    """Multiply a column by P."""
    for c in range(np.uintp(len(wiring))):
        differences[c] = mix(column, wiring, tape, c)


@helper
def carry_back(column: Vectors, wiring: Array, tape: Tape, carried: Vectors, differences: Vectors) -> None:
    """Multiply a column u by Pᵀ, and add the derivative of uᵀPv to the tape, given what `carry` kept of v."""
    adjoint = tape.adjoint
    for step in range(len(wiring)):
        c = np.uintp(len(wiring) - 1 - step)
        difference = mix(column, wiring, tape, c)
        adjoint[c], differences[c] = adjoint[c] + difference * carried[c], difference


@helper
def pull_back(by_gap: Vectors, wiring: Array, tape: Tape, gradient: Vectors, differences: Vectors) -> None:
    """Turn derivatives by each gap, and a `gradient` by the sorted values, into a gradient by the inputs."""
    swap, slope_gap = tape.swap, tape.slope_gap
    for step in range(len(wiring)):
        c = np.uintp(len(wiring) - 1 - step)
        low, high = wiring[c, LOW], wiring[c, HIGH]
        a, b = gradient[low], gradient[high]
        differences[c] = a - b
        moved = by_gap[c] + (a - b) * (plain(swap[c]) - slope_gap[c])
        gradient[low], gradient[high] = a - moved, b + moved

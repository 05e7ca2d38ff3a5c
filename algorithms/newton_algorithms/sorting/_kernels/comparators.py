"""The sweeps over a sorting network that all its kernels share. Each lane holds another list.

A comparator sees the gap d = b − a between its wires. It keeps the share α = F(d/τ) of each wire and swaps
the rest, for the values and for any column of numbers that travels with them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._lanes.elementary import absolute, arctan, erfcx, helper, inline, largest, sqrt
from ..._lanes.vector import where, zeros
from .._distributions import DISTRIBUTIONS, PHI_OFFSET
from .wide import exp_like, lift, narrow

CODES = {name: code for code, name in enumerate(DISTRIBUTIONS)}
_CAUCHY, _RECIPROCAL, _OPTIMAL = CODES["cauchy"], CODES["reciprocal"], CODES["optimal"]
_GAUSSIAN, _LOGISTIC_PHI = CODES["gaussian"], CODES["logistic_phi"]

# Columns of the wiring table, which has a row for each comparator.
LOW, HIGH, TOO_SHORT, FIRST, STOP = range(5)


class Tape(NamedTuple):
    """What each comparator did. Derivatives are by its gap."""

    keep: Any  # α
    swap: Any  # 1 − α
    slope: Any  # α′
    bend: Any  # α″/α′
    lever: Any  # α′·d
    pull: Any  # the derivative by α of whatever is being differentiated


@helper
def new_tape(size: int, zero: Any, one: Any) -> Tape:
    return Tape(
        zeros(size, one),
        zeros(size, one),
        zeros(size, one),
        zeros(size, zero),
        zeros(size, zero),
        zeros(size, one),
    )


@inline
def _tail(distribution: int, v: Any, one: Any) -> Any:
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
    # Past the limits below, sums of wide exponents would no longer be whole numbers.
    if distribution == _GAUSSIAN:
        v = np.minimum(v, 1e6)
        bell = exp_like(-0.5 * v * v, one)
        return bell * lift(0.5 * erfcx(v * 0.5**0.5), one), bell * lift(0 * v + math.tau**-0.5, one), 0 - v
    odds = exp_like(0 - np.minimum(v, 1e12), one)
    head = 1 / (1 + narrow(odds))
    return odds * lift(head, one), odds * lift(head * head, one), 1 - 2 * head


@helper
def compare(
    values: Any, count: Any, wiring: Any, distribution: int, steepness: float, tape: Tape, one: Any
) -> None:
    """Sort `values` in place and fill the tape. Comparators that a list is too short for keep everything."""
    zero = count * 0
    nothing = lift(zero, one)
    keep, swap, slope, bend, lever, pull = tape
    for c in range(len(wiring)):
        low, high = wiring[c, LOW], wiring[c, HIGH]
        a, b = values[low], values[high]
        gap = np.minimum(absolute(b - a), largest(zero))
        v, rate, rate_bend = gap * steepness, zero + steepness, zero
        if distribution == _LOGISTIC_PHI:
            inverse = 1 / (gap + PHI_OFFSET)
            shrink, share = sqrt(sqrt(inverse)), gap * inverse
            v, rate = gap * shrink * steepness, shrink * (1 - 0.25 * share) * steepness
            rate_bend = where(gap > 0, inverse * (0.3125 * share - 0.5) / (1 - 0.25 * share), 0)
        tail, density, curve = _tail(distribution, np.minimum(v, largest(zero)), one)
        active, ordered = count > wiring[c, TOO_SHORT], b >= a
        head, sign = lift(1 - narrow(tail), one), where(ordered, zero + 1, -1)
        keep[c] = where(active, where(ordered, head, tail), one)
        swap[c] = where(active, where(ordered, tail, head), nothing)
        slope[c] = where(active, density * lift(rate, one), nothing)
        bend[c] = sign * (curve * rate + rate_bend)
        lever[c] = sign * gap * narrow(slope[c])
        pull[c] = nothing
        kept, swapped = narrow(keep[c]), narrow(swap[c])
        values[low], values[high] = kept * a + swapped * b, swapped * a + kept * b


@inline
def mix(column: Any, wiring: Any, tape: Tape, c: Any) -> Any:
    """Pass a column through comparator `c`, in either direction. Returns its difference before that."""
    low, high, keep, swap = wiring[c, LOW], wiring[c, HIGH], tape.keep[c], tape.swap[c]
    a, b = column[low], column[high]
    column[low], column[high] = keep * a + swap * b, swap * a + keep * b
    return a - b


@helper
def carry(column: Any, wiring: Any, tape: Tape, differences: Any) -> None:
    """Multiply a column by P."""
    for c in range(np.uintp(len(wiring))):
        differences[c] = mix(column, wiring, tape, c)


@helper
def carry_back(column: Any, wiring: Any, tape: Tape, carried: Any, differences: Any) -> None:
    """Multiply a column u by Pᵀ, and add the derivative of uᵀPv to the tape, given what `carry` kept of v."""
    pull = tape.pull
    for step in range(len(wiring)):
        c = np.uintp(len(wiring) - 1 - step)
        difference = mix(column, wiring, tape, c)
        pull[c], differences[c] = pull[c] + difference * carried[c], difference


@helper
def pull_back(by_gap: Any, wiring: Any, tape: Tape, gradient: Any, differences: Any) -> None:
    """Turn derivatives by each gap, and a `gradient` by the sorted values, into a gradient by the inputs."""
    swap, lever = tape.swap, tape.lever
    for step in range(len(wiring)):
        c = np.uintp(len(wiring) - 1 - step)
        low, high = wiring[c, LOW], wiring[c, HIGH]
        a, b = gradient[low], gradient[high]
        differences[c] = a - b
        moved = by_gap[c] + (a - b) * (narrow(swap[c]) - lever[c])
        gradient[low], gradient[high] = a - moved, b + moved

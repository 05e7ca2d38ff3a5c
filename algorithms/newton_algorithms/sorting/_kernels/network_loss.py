"""The ranking loss of a sorting network with its gradient and Hessian, for eight lists at a time.

Column g of the mass M starts as the indicator of label group g, and travels through the network alone. No
matrix is stored: one pass over the columns sums up each row, and a second one differentiates. Where a wrong
group dominates a row, 1 − M is taken as the sum of the row's other entries.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from ..._jit import Kernel, jit
from ..._lanes.elementary import helper, inline, surprise
from ..._lanes.vector import WIDTH, lane, where, with_lane, zero_for, zeros
from .comparators import FIRST, HIGH, LOW, STOP, Tape, carry, carry_back, compare, new_tape, pull_back
from .labels import read_list
from .wide import lift, log_of, narrow, one_for, underflowed

_DOMINANT = 0.75


class _Rows(NamedTuple):
    """For each rank: the group that should be there, the wrong one that dominates (or −1), and their mass."""

    owner: Any
    usurper: Any
    owned: Any
    rest: Any  # all but the usurper's


@inline
def _start(column: Any, groups: Any, g: int, one: Any) -> None:
    nothing = lift(groups[0] * 0, one)
    for w in range(len(column)):
        column[w] = where(groups[w] == g, one, nothing)


@helper
def _sum_rows(groups: Any, count: Any, wiring: Any, tape: Tape, rows: _Rows, carried: Any, one: Any) -> Any:
    """Fill `rows`. Returns the sum of the cross-entropies: infinite where a mass has underflowed."""
    n, zero = len(groups), count * 0
    nothing = lift(zero, one)
    owner, usurper, owned, rest = rows
    column, missed, spared, unspared = zeros(n, one), zeros(n, zero), zeros(n, zero), zeros(n, zero)
    for r in range(n):
        usurper[r], owned[r], rest[r], spared[r] = zero - 1, one, nothing, zero + 1
    for g in range(n):
        _start(column, groups, g, one)
        carry(column, wiring, tape, carried)
        for r in range(n):
            right = owner[r] == g
            wrong = where(right, 0, narrow(column[r]))
            dominant = wrong > _DOMINANT
            owned[r] = where(right, column[r], owned[r])
            usurper[r] = where(dominant, g, usurper[r])
            rest[r] = rest[r] + where(dominant, nothing, column[r])
            missed[r] += wrong
            unspared[r] += wrong * (1 - unspared[r])
            spared[r] *= where(dominant, 1, 1 - wrong)
    loss = zero
    for r in range(n):
        rest[r] = where(usurper[r] < 0, one, rest[r])
        row = surprise(log_of(owned[r]), missed[r]) + surprise(
            log_of(rest[r] * lift(spared[r], one)), unspared[r]
        )
        loss += where(underflowed(owned[r]), math.inf, row)
    return loss


@helper
def _gap_tangents(wiring: Any, tape: Tape, tangents: Any, zero: Any) -> None:
    """The derivative of each comparator's gap by each input."""
    n = tangents.shape[1]
    wires = zeros((n, n), zero)
    for k in range(n):
        wires[k, k] = zero + 1
    for c in range(len(wiring)):
        low, high, follow = wiring[c, LOW], wiring[c, HIGH], narrow(tape.swap[c]) - tape.lever[c]
        for k in range(wiring[c, FIRST], wiring[c, STOP]):
            tangents[c, k] = gap = wires[high, k] - wires[low, k]
            wires[low, k] += follow * gap
            wires[high, k] -= follow * gap


@helper
def _column_tangents(
    wiring: Any, tape: Tape, carried: Any, returned: Any, gaps: Any, crossed: Any, tangents: Any, nothing: Any
) -> None:
    """Differentiate a column by each input, and add the mixed second derivatives by gap and input."""
    for w in range(len(tangents)):
        for k in range(len(tangents)):
            tangents[w, k] = nothing
    for c in range(len(wiring)):
        low, high, keep, swap = wiring[c, LOW], wiring[c, HIGH], tape.keep[c], tape.swap[c]
        forward, backward = tape.slope[c] * carried[c], tape.slope[c] * returned[c]
        for k in range(wiring[c, FIRST], wiring[c, STOP]):
            a, b, moved = tangents[low, k], tangents[high, k], forward * lift(gaps[c, k], keep)
            crossed[c, k] += narrow(backward * (a - b))
            tangents[low, k], tangents[high, k] = keep * a + (swap * b + moved), swap * a + (keep * b - moved)


@helper
def _add_squares(factors: Any, half: Any) -> None:
    """Add FFᵀ to the matrix that is `half` plus its transpose."""
    n = len(factors)
    for k in range(n):
        for m in range(k + 1):
            even = odd = factors[0, 0] * 0
            for r in range(0, factors.shape[1], 2):  # two sums, so that neither waits for the other
                even += factors[k, r] * factors[m, r]
                odd += factors[k, r + 1] * factors[m, r + 1]
            half[k, m] += (even + odd) * (0.5 if m == k else 1.0)


@helper
def _differentiate(
    groups: Any, wiring: Any, tape: Tape, rows: _Rows, carried: Any, gradient: Any, half: Any, one: Any
) -> None:
    """Fill the gradient and, unless `half` is empty, a matrix that plus its transpose is the Hessian."""
    n, m, size, zero = len(groups), len(half), len(wiring), groups[0] * 0
    nothing = lift(zero, one)
    owner, usurper, owned, rest = rows
    column, rates, returned = zeros(n, one), zeros(n, one), zeros(size, one)
    gaps, crossed, factors = zeros((size, m), zero), zeros((size, m), zero), zeros((m, m + m % 2), zero)
    tangents, rest_tangents = zeros((m, m), one), zeros((m, m + m % 2), zero)
    if m:
        _gap_tangents(wiring, tape, gaps, zero)
    for r in range(n):
        owned[r], rest[r] = nothing - one / owned[r], where(usurper[r] < 0, nothing, one / rest[r])
    for g in range(n):
        _start(column, groups, g, one)
        carry(column, wiring, tape, carried)
        for r in range(n):
            dominant = usurper[r] == g
            wrong = where(dominant, nothing, lift(1 / (1 - narrow(column[r])), one))
            rates[r] = where(owner[r] == g, owned[r], wrong)
            column[r] = rates[r] - where(dominant, nothing, rest[r])
        carry_back(column, wiring, tape, carried, returned)
        if m:
            _column_tangents(wiring, tape, carried, returned, gaps, crossed, tangents, nothing)
            for r in range(n):
                shared = where(usurper[r] == g, nothing, rest[r])
                for k in range(n):
                    factors[k, r] = narrow(tangents[r, k] * rates[r])
                    rest_tangents[k, r] += narrow(tangents[r, k] * shared)
            _add_squares(factors, half)
    by_gap, by_value, curvature = zeros(size, zero), zeros(size, zero), zeros(size, zero)
    for c in range(size):
        by_gap[c] = narrow(tape.pull[c] * tape.slope[c])
    pull_back(by_gap, wiring, tape, gradient, by_value)
    if m:
        _add_squares(rest_tangents, half)
        for c in range(size):
            by_value_twice = 2 * narrow(tape.slope[c]) + tape.bend[c] * tape.lever[c]
            curvature[c] = 0.5 * (by_gap[c] * tape.bend[c] - by_value[c] * by_value_twice)
        for k in range(n):
            for c in range(size):
                by_gap[c] = crossed[c, k] + curvature[c] * gaps[c, k]
            row = zeros(n, zero)
            pull_back(by_gap, wiring, tape, row, by_value)
            for j in range(n):
                half[k, j] += row[j]


@jit()
def _run(worker: int, lists: Any, network: Any, results: Any, wide: Any) -> None:
    scores, labels, mask, weights = lists
    wiring, distribution, steepness = network
    losses, gradients, halves = results
    n, m, zero, one = scores.shape[1], halves.shape[1], zero_for(scores), one_for(scores, wide)
    tape, carried = new_tape(len(wiring), zero, one), zeros(len(wiring), one)
    rows = _Rows(zeros(n, zero), zeros(n, zero), zeros(n, one), zeros(n, one))
    items, lower, kept = zeros((WIDTH, n), 0), zeros(n, 0), zeros(n, 0.0)
    values, groups = zeros(n, zero), zeros(n, zero)
    for first in range(worker * WIDTH, len(scores), len(halves) * WIDTH):
        count, used = zero, min(WIDTH, len(scores) - first)
        for w in range(n):
            values[w], groups[w] = zero, zero - 1
        for at in range(used):
            i = first + at
            length = read_list(scores[i], labels[i], mask[i], items[at], lower, kept)
            count = with_lane(count, at, length)
            for w in range(length):
                values[w] = with_lane(values[w], at, scores[i, items[at, w]])
                groups[w] = with_lane(groups[w], at, lower[w])
        for r in range(n):
            owner = rows.owner[r - 1] if r else zero
            for w in range(n):
                owner = where(groups[w] == r, r, owner)
            rows.owner[r] = where(count > r, owner, -1)
        compare(values, count, wiring, distribution, steepness, tape, one)
        loss = _sum_rows(groups, count, wiring, tape, rows, carried, one)
        gradient, half = zeros(n, zero), zeros((m, m), zero)
        if len(gradients):
            _differentiate(groups, wiring, tape, rows, carried, gradient, half, one)
        for at in range(used):
            i, length = first + at, int(lane(count, at))
            scale = 1 / max(length * length, 1)
            losses[i] = math.nan if length < 0 else lane(loss, at) * scale
            for w in range(length if len(gradients) else 0):
                gradients[i, items[at, w]] = lane(gradient[w], at) * scale
            if m and math.isfinite(losses[i]) and weights[i] != 0:
                for k in range(length):
                    for j in range(length):
                        halves[worker, items[at, k], items[at, j]] += (
                            lane(half[k, j], at) * scale * weights[i]
                        )


@Kernel
def network_loss(
    scores: Any, labels: Any, mask: Any, weights: Any, losses: Any, gradients: Any, halves: Any,
    wiring: Any, distribution: int, steepness: float, wide: Any,
) -> None:  # fmt: skip
    for worker in prange(len(halves)):
        lists, results = (scores, labels, mask, weights), (losses, gradients, halves)
        _run(np.intp(worker), lists, (wiring, distribution, steepness), results, wide)

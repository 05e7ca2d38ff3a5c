"""The ranking loss of a sorting network with its gradient and Hessian, for eight lists at a time.

Column g of the mass M starts as the indicator of label group g, and travels through the network alone. No
matrix is stored: one pass over the columns sums up each row, and a second one differentiates. Where a wrong
group dominates a row, 1 − M is taken as the sum of the row's other entries.
"""

import math
from typing import NamedTuple

from newton_losses._core.launcher import Kernel, helper, inline
from newton_losses._core.simd import Array, Arrays, Vector, Vectors
from newton_losses._core.simd.elementary import log, negative_log
from newton_losses._core.simd.extended import lift, log_of, one_like, plain, underflowed
from newton_losses._core.simd.lanes import WIDTH, constant, lane, where, with_lane, zeros

from .comparators import FIRST, HIGH, LOW, STOP, Tape, carry, carry_back, compare, new_tape, pull_back
from .lists import find_groups, weigh_groups

_DOMINANT = 0.75


class _Rows(NamedTuple):
    """For each rank: the group that should be there, the wrong one that dominates (or −1), and their mass."""

    target: Vectors
    dominant: Vectors
    on_target: Vectors
    rest: Vectors  # all but the dominant wrong group's
    weights: Vectors  # by group, or empty


@inline
def _weight_of(groups: Vector, weights: Vectors) -> Vector:
    found = groups * 0
    for g in range(len(weights)):
        found = where(groups == g, weights[g], found)
    return found


@inline
def _start(column: Vectors, groups: Vectors, g: int, one: Vector) -> None:
    nothing = lift(groups[0] * 0, one)
    for w in range(len(column)):
        column[w] = where(groups[w] == g, one, nothing)


@helper
def _sum_rows(
    groups: Vectors, count: Vector, wiring: Array, tape: Tape, rows: _Rows, carried: Vectors, one: Vector
) -> Vector:
    """Fill `rows`. Returns the sum of the cross-entropies: infinite where a mass has underflowed."""
    n, zero = len(groups), count * 0
    nothing, loss = lift(zero, one), zero
    target, dominant, on_target, rest, weights = rows
    column, missed, complement, any_wrong = zeros(n, one), zeros(n, zero), zeros(n, zero), zeros(n, zero)
    for r in range(n):
        dominant[r], on_target[r], rest[r], complement[r] = zero - 1, one, nothing, zero + 1
    for g in range(n):
        _start(column, groups, g, one)
        carry(column, wiring, tape, carried)
        for r in range(n):
            right = target[r] == g
            wrong = where(right, 0, plain(column[r]))
            dominates = wrong > _DOMINANT
            on_target[r] = where(right, column[r], on_target[r])
            dominant[r] = where(dominates, g, dominant[r])
            rest[r] = rest[r] + where(dominates, nothing, column[r])
            missed[r] += wrong
            any_wrong[r] += wrong * (1 - any_wrong[r])
            complement[r] *= where(dominates, 1, 1 - wrong)
            if len(weights):  # then the complements cannot share one logarithm
                loss += weights[g] * where(dominates, 0, negative_log(log(1 - wrong), wrong))
                any_wrong[r], complement[r] = zero + 1, zero + 1
    for r in range(n):
        rest[r] = where(dominant[r] < 0, one, rest[r])
        hit = negative_log(log_of(on_target[r]), missed[r])
        miss = negative_log(log_of(rest[r] * lift(complement[r], one)), any_wrong[r])
        if len(weights):
            hit, miss = hit * _weight_of(target[r], weights), miss * _weight_of(dominant[r], weights)
        loss += where(underflowed(on_target[r]), math.inf, hit + miss)
    return loss


@helper
def _gap_tangents(wiring: Array, tape: Tape, tangents: Vectors, zero: Vector) -> None:
    """The derivative of each comparator's gap by each input."""
    n = tangents.shape[1]
    wires = zeros((n, n), zero)
    for k in range(n):
        wires[k, k] = zero + 1
    for c in range(len(wiring)):
        low, high, follow = wiring[c, LOW], wiring[c, HIGH], plain(tape.swap[c]) - tape.slope_gap[c]
        for k in range(wiring[c, FIRST], wiring[c, STOP]):
            tangents[c, k] = gap = wires[high, k] - wires[low, k]
            wires[low, k] += follow * gap
            wires[high, k] -= follow * gap


@helper
def _column_tangents(
    wiring: Array,
    tape: Tape,
    carried: Vectors,
    returned: Vectors,
    gaps: Vectors,
    crossed: Vectors,
    tangents: Vectors,
    nothing: Vector,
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
            crossed[c, k] += plain(backward * (a - b))
            tangents[low, k], tangents[high, k] = keep * a + (swap * b + moved), swap * a + (keep * b - moved)


@helper
def _add_squares(factors: Vectors, half: Vectors) -> None:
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
    groups: Vectors,
    wiring: Array,
    tape: Tape,
    rows: _Rows,
    carried: Vectors,
    gradient: Vectors,
    half: Vectors,
    one: Vector,
) -> None:
    """Fill the gradient and, unless `half` is empty, a matrix that plus its transpose is the Hessian."""
    n, m, size, zero = len(groups), len(half), len(wiring), groups[0] * 0
    nothing = lift(zero, one)
    target, dominant, on_target, rest, weights = rows
    column, rates, returned = zeros(n, one), zeros(n, one), zeros(size, one)
    gaps, crossed, factors = zeros((size, m), zero), zeros((size, m), zero), zeros((m, m + m % 2), zero)
    tangents, rest_tangents = zeros((m, m), one), zeros((m, m + m % 2), zero)
    if m:
        _gap_tangents(wiring, tape, gaps, zero)
    for r in range(n):
        on_target[r], rest[r] = nothing - one / on_target[r], where(dominant[r] < 0, nothing, one / rest[r])
        if len(weights):
            rest[r] = rest[r] * lift(_weight_of(dominant[r], weights), one)
    for g in range(n):
        _start(column, groups, g, one)
        carry(column, wiring, tape, carried)
        for r in range(n):
            dominates = dominant[r] == g
            wrong = where(dominates, nothing, lift(1 / (1 - plain(column[r])), one))
            rates[r] = where(target[r] == g, on_target[r], wrong)
            if len(weights):
                rates[r] = rates[r] * lift(weights[g], one)
            column[r] = rates[r] - where(dominates, nothing, rest[r])
        carry_back(column, wiring, tape, carried, returned)
        if m:
            _column_tangents(wiring, tape, carried, returned, gaps, crossed, tangents, nothing)
            for r in range(n):
                to_rest = where(dominant[r] == g, nothing, rest[r])
                for k in range(n):
                    factors[k, r] = plain(tangents[r, k] * rates[r])
                    rest_tangents[k, r] += plain(tangents[r, k] * to_rest)
            _add_squares(factors, half)
    by_gap, by_value, second = zeros(size, zero), zeros(size, zero), zeros(size, zero)
    for c in range(size):
        by_gap[c] = plain(tape.adjoint[c] * tape.slope[c])
    pull_back(by_gap, wiring, tape, gradient, by_value)
    if m:
        _add_squares(rest_tangents, half)
        for c in range(size):
            by_value_twice = 2 * plain(tape.slope[c]) + tape.curvature[c] * tape.slope_gap[c]
            second[c] = 0.5 * (by_gap[c] * tape.curvature[c] - by_value[c] * by_value_twice)
        for k in range(n):
            for c in range(size):
                by_gap[c] = crossed[c, k] + second[c] * gaps[c, k]
            row = zeros(n, zero)
            pull_back(by_gap, wiring, tape, row, by_value)
            for j in range(n):
                half[k, j] += row[j]


@Kernel
def network_loss(worker: int, workers: int, lists: Arrays, options: tuple, outputs: Arrays) -> None:
    scores, weights, (losses, gradients, halves) = lists[0], lists[-1], outputs
    wants_gradient, factor, wiring, extended = options[0], options[1], options[2], options[-1]
    n, m, zero = scores.shape[1], halves.shape[1], constant(scores, 0)
    one = one_like(zero, extended)
    tape, carried = new_tape(len(wiring), zero, one), zeros(len(wiring), one)
    rows = _Rows(zeros(n, zero), zeros(n, zero), zeros(n, one), zeros(n, one), zeros(lists[4].shape[1], zero))
    items, lower, scratch = zeros((WIDTH, n), 0), zeros(n, 0), zeros(n, 0.0)
    values, groups = zeros(n, zero), zeros(n, zero)
    for first in range(worker * WIDTH, len(scores), workers * WIDTH):
        count, used = zero, min(WIDTH, len(scores) - first)
        for w in range(n):
            values[w], groups[w] = zero, zero - 1
        for at in range(used):
            i = first + at
            length = find_groups(lists, i, items[at], lower, scratch, gradients)
            count = with_lane(count, at, length)
            for w in range(length):
                values[w] = with_lane(values[w], at, scores[i, items[at, w]])
                groups[w] = with_lane(groups[w], at, lower[w])
            if len(rows.weights):
                weigh_groups(lists[4][i], items[at], lower, length, scratch)
                for g in range(n):
                    rows.weights[g] = with_lane(rows.weights[g], at, scratch[g] if g < length else 0.0)
        for r in range(n):
            target = rows.target[r - 1] if r else zero
            for w in range(n):
                target = where(groups[w] == r, r, target)
            rows.target[r] = where(count > r, target, -1)
        compare(values, count, options[2:], tape, one)
        loss = _sum_rows(groups, count, wiring, tape, rows, carried, one)
        gradient, half = zeros(n, zero), zeros((m, m), zero)
        if wants_gradient:
            _differentiate(groups, wiring, tape, rows, carried, gradient, half, one)
        for at in range(used):
            i, length = first + at, int(lane(count, at))
            scale = factor / max(length * length, 1)
            losses[i] = math.nan if length < 0 else lane(loss, at) * scale
            for w in range(length if wants_gradient else 0):
                gradients[i, items[at, w]] = lane(gradient[w], at) * scale
            for k in range(length if m and math.isfinite(losses[i]) else 0):
                for j in range(length):
                    halves[worker, items[at, k], items[at, j]] += lane(half[k, j], at) * scale * weights[i]

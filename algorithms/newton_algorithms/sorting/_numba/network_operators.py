"""A sorting network's sorted values, its matrix P, or weights times P; or their gradient."""

import numpy as np

from newton_losses._core.launcher import Kernel, inline
from newton_losses._core.simd import Array, Arrays, Vector, Vectors
from newton_losses._core.simd.extended import lift, log_of, one_like, plain, underflowed
from newton_losses._core.simd.lanes import WIDTH, constant, lane, where, with_lane, zeros

from .comparators import carry, carry_back, compare, mix, new_tape, pull_back
from .launch import LOG_TOP, MATRIX, SORT


@inline
def _load(array: Array, first: int, buffer: Vectors, count: Vector) -> None:
    """Read the lists from `first` on, with zeros for padding. The last list fills any spare lanes."""
    for w in range(len(buffer)):
        x = count
        for at in range(WIDTH):
            x = with_lane(x, at, array[np.uintp(min(first + at, len(array) - 1)), w])
        buffer[w] = where(count > w, x, 0)


@inline
def _store(buffer: Vectors, array: Array, counts: Array, first: int, row: int) -> None:
    for at in range(min(WIDTH, len(array) - first)):
        count = counts[first + at, 0]
        for w in range(count if row < count else 0):
            array[first + at, row, w] = lane(buffer[w], at)


@Kernel
def network_operator(worker: int, workers: int, inputs: Arrays, options: tuple, outputs: Arrays) -> None:
    (x, counts, weights, cotangent), out = inputs, outputs[0]
    operation, wiring, extended = options[0], options[1], options[-1]
    n, size, zero = x.shape[1], len(wiring), constant(x, 0)
    one = one_like(zero, extended)
    backward, nothing = len(cotangent) > 0, lift(zero, one)
    tape, carried, by_gap = new_tape(size, zero, one), zeros(size, one), zeros(size, zero)
    buffer, start, row, column = zeros(n, zero), zeros(n, zero), zeros(n, one), zeros(n, one)
    for first in range(worker * WIDTH, len(x), workers * WIDTH):
        count = zero
        for at in range(min(WIDTH, len(x) - first)):
            count = with_lane(count, at, counts[first + at, 0])
        _load(x, first, buffer, count)
        compare(buffer, count, options[1:], tape, one)
        for r in range(n if operation == MATRIX else 0 if operation == SORT else 1):
            if operation == MATRIX:
                for w in range(n):
                    start[w] = zero + (1 if w == r else 0)
            else:
                _load(weights, first, start, count)
            if not backward or operation == LOG_TOP:
                for w in range(n):
                    row[w] = lift(start[w], one)
                for step in range(size):
                    mix(row, wiring, tape, np.uintp(size - 1 - step))
            if backward:
                _load(cotangent[:, r], first, buffer, where(count > r, count, 0))
                for w in range(n):
                    column[w] = lift(buffer[w], one)
                    if operation == LOG_TOP:
                        column[w] = where(underflowed(row[w]), nothing, column[w] / row[w])
                    row[w] = lift(start[w], one)
                carry(column, wiring, tape, carried)
                carry_back(row, wiring, tape, carried, carried)
            else:
                for w in range(n):
                    buffer[w] = log_of(row[w]) if operation == LOG_TOP else plain(row[w])
                _store(buffer, out, counts, first, r)
        if backward:
            for w in range(n):
                buffer[w] = zero
            if operation == SORT:
                _load(cotangent[:, 0], first, buffer, count)
            for c in range(size):
                by_gap[c] = plain(tape.adjoint[c] * tape.slope[c])
            pull_back(by_gap, wiring, tape, buffer, tape.curvature)  # the curvatures are of no use here
        if backward or operation == SORT:
            _store(buffer, out, counts, first, np.intp(0))

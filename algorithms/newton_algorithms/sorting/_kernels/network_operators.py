"""A sorting network's sorted values, its matrix P, or weights times P; or their gradient."""

from typing import Any

import numpy as np
from numba import prange

from ..._jit import Kernel, jit
from ..._lanes.elementary import helper
from ..._lanes.vector import WIDTH, lane, where, with_lane, zero_for, zeros
from .comparators import carry, carry_back, compare, mix, new_tape, pull_back
from .operations import LOG_SPREAD, MATRIX, SORT
from .wide import lift, log_of, narrow, one_for, underflowed


@helper
def _load(array: Any, first: int, row: int, buffer: Any) -> None:
    """Read a row of the lists from `first` on. The last list stands in for those past the end."""
    for at in range(WIDTH):
        source = array[min(first + at, len(array) - 1), row]
        for w in range(len(buffer)):
            buffer[w] = with_lane(buffer[w], at, source[w])


@helper
def _store(buffer: Any, array: Any, first: int, row: int) -> None:
    for at in range(min(WIDTH, len(array) - first)):
        for w in range(len(buffer)):
            array[first + at, row, w] = lane(buffer[w], at)


@jit()
def _run(worker: int, workers: int, operation: int, lists: Any, network: Any, out: Any, wide: Any) -> None:
    x, counts, weights, cotangent = lists
    wiring, distribution, steepness = network
    n, size, zero, one = x.shape[2], len(wiring), zero_for(x), one_for(x, wide)
    backward, nothing = len(cotangent) > 0, lift(zero, one)
    tape, carried, by_gap = new_tape(size, zero, one), zeros(size, one), zeros(size, zero)
    buffer, start, row, column = zeros(n, zero), zeros(n, zero), zeros(n, one), zeros(n, one)
    for first in range(worker * WIDTH, len(x), workers * WIDTH):
        count = zero
        for at in range(min(WIDTH, len(x) - first)):
            count = with_lane(count, at, counts[first + at])
        _load(x, first, np.intp(0), buffer)
        compare(buffer, count, wiring, distribution, steepness, tape, one)
        for r in range(n if operation == MATRIX else 0 if operation == SORT else 1):
            if operation == MATRIX:
                for w in range(n):
                    start[w] = zero + (1 if w == r else 0)
            else:
                _load(weights, first, r, start)
            if not backward or operation == LOG_SPREAD:
                for w in range(n):
                    row[w] = lift(start[w], one)
                for step in range(size):
                    mix(row, wiring, tape, np.uintp(size - 1 - step))
            if backward:
                _load(cotangent, first, r, buffer)
                for w in range(n):
                    column[w] = lift(buffer[w], one)
                    if operation == LOG_SPREAD:
                        column[w] = where(underflowed(row[w]), nothing, column[w] / row[w])
                    row[w] = lift(start[w], one)
                carry(column, wiring, tape, carried)
                carry_back(row, wiring, tape, carried, carried)
            else:
                for w in range(n):
                    buffer[w] = log_of(row[w]) if operation == LOG_SPREAD else narrow(row[w])
                _store(buffer, out, first, r)
        if backward:
            for w in range(n):
                buffer[w] = zero
            if operation == SORT:
                _load(cotangent, first, np.intp(0), buffer)
            for c in range(size):
                by_gap[c] = narrow(tape.pull[c] * tape.slope[c])
            pull_back(by_gap, wiring, tape, buffer, tape.bend)  # the bends are of no use here
        if backward or operation == SORT:
            _store(buffer, out, first, np.intp(0))


@Kernel
def network_operator(
    workers: int, operation: int, x: Any, counts: Any, weights: Any, cotangent: Any, out: Any,
    wiring: Any, distribution: int, steepness: float, wide: Any,
) -> None:  # fmt: skip
    """Arrays are (list, row, item). Given a cotangent, `out` gets the gradient in place of the result."""
    for worker in prange(workers):
        lists = (x, counts, weights, cotangent)
        _run(np.intp(worker), workers, operation, lists, (wiring, distribution, steepness), out, wide)

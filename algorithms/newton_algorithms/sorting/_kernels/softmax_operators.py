"""The sorted values of NeuralSort or SoftSort, their matrix P, or weights times P; or their gradient."""

from typing import Any

import numpy as np
from numba import prange

from ..._jit import Kernel, jit
from ..._lanes.elementary import total
from ..._lanes.vector import WIDTH, lane, where, with_lane, zero_for, zeros
from .operations import MATRIX, SORT, SPREAD
from .softmax_rows import add_by_gap, drain_to_items, ranks_from, reach, softmax, sort_list


@jit()
def _run(
    worker: int, workers: int, operation: int, lists: Any, growth: float, steepness: float, out: Any
) -> None:
    x, counts, weights, cotangent, columns = lists
    n, zero, backward = x.shape[2], zero_for(x), len(cotangent) > 0
    costs, p, by_p, by_gap = zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero)
    sums, masses, items, gaps = zeros(n, zero), zeros(n, zero), zeros(n, np.uintp(0)), zeros(n, x[0, 0, 0])
    for i in range(worker * len(x) // workers, (worker + 1) * len(x) // workers):
        count, values = counts[i], x[i, 0]
        sort_list(values, count, steepness, items, gaps)
        for first in range(0, count, WIDTH):
            used, by_rank = min(WIDTH, count - first), zero
            if operation == SPREAD or (operation == SORT and backward):
                source = cotangent[i, 0] if operation == SORT else weights[min(i, len(weights) - 1), 0]
                for at in range(used):
                    by_rank = with_lane(by_rank, at, source[first + at])
            ranks, new = ranks_from(first, count, zero)
            start, stop = reach(gaps, count, first, growth)
            softmax(gaps, start, stop, ranks, growth, costs, p)
            mean, span = zero, range(max(start, 0), stop)
            for q in span:
                item, rate = items[q], zero
                if operation == SORT:
                    rate += values[item]
                    sums[q] += p[q] * by_rank
                elif operation == SPREAD and backward:
                    rate = (by_rank - columns[i, 0, q]) * (cotangent[i, 0, item] * columns[i, 1, q])
                elif operation == SPREAD:
                    sums[q] += p[q] * by_rank
                    masses[q] += where(new, p[q], 0)
                elif backward:
                    for at in range(WIDTH):
                        rate = with_lane(rate, at, cotangent[i, first + min(at, used - 1), item])
                by_p[q] = rate
                mean += p[q] * rate
            if backward:
                for q in span:
                    by_p[q] = p[q] * (by_p[q] - mean) * (by_rank if operation == SORT else zero + 1)
                add_by_gap(by_p, start, stop, ranks, new, growth, by_gap)
            elif operation == SORT:
                for at in range(used):
                    out[i, 0, first + at] = lane(mean, at)
            elif operation == MATRIX:
                for at in range(used):
                    for q in span:
                        out[i, first + at, items[q]] = lane(p[q], at)
        if backward:
            drain_to_items(by_gap, count, items, steepness, out[i, 0])
        for q in range(count):
            if operation == SPREAD and not backward:
                mass = total(masses[q])
                out[i, 0, items[q]] = columns[i, 0, q] = total(sums[q]) / mass
                columns[i, 1, q] = 1 / mass
            elif operation == SORT and backward:
                out[i, 0, items[q]] += total(sums[q])
            sums[q] = masses[q] = zero


@Kernel
def softmax_operator(
    workers: int, operation: int, x: Any, counts: Any, weights: Any, cotangent: Any, out: Any,
    growth: float, steepness: float, columns: Any,
) -> None:  # fmt: skip
    """As `network_operator`, but a spread keeps its result and 1/Σ of each column of P in `columns`."""
    for worker in prange(workers):
        lists = (x, counts, weights, cotangent, columns)
        _run(np.intp(worker), workers, operation, lists, growth, steepness, out)

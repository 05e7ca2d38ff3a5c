"""The sorted values of NeuralSort or SoftSort, their matrix P, or weights times P; or their gradient."""

import numpy as np

from newton_losses._core.launcher import Kernel, tasks_of
from newton_losses._core.simd import Arrays
from newton_losses._core.simd.elementary import total
from newton_losses._core.simd.lanes import WIDTH, constant, lane, where, with_lane, zeros

from .launch import EXPECTATION, MATRIX, SORT
from .softmax_rows import add_by_gap, flush_to_items, nonzero_span, ranks_from, softmax, sort_list


@Kernel
def softmax_operator(worker: int, workers: int, inputs: Arrays, options: tuple, outputs: Arrays) -> None:
    """An expectation keeps its result and 1/Σ of each column of P in `columns`, for its gradient."""
    (x, counts, weights, cotangent), (operation, growth, steepness), (out, columns) = inputs, options, outputs
    n, zero, backward = x.shape[1], constant(x, 0), len(cotangent) > 0
    costs, p, by_p, by_gap = zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero)
    sums, masses, items, gaps = zeros(n, zero), zeros(n, zero), zeros(n, np.uintp(0)), zeros(n, x[0, 0])
    for i in tasks_of(worker, workers, len(x)):
        count, values = counts[i, 0], x[i]
        sort_list(values, count, steepness, items, gaps)
        for first in range(0, count, WIDTH):
            used, by_rank = min(WIDTH, count - first), zero
            if operation == EXPECTATION or (operation == SORT and backward):
                source = cotangent[i, 0] if operation == SORT else weights[min(i, len(weights) - 1)]
                for at in range(used):
                    by_rank = with_lane(by_rank, at, source[first + at])
            ranks, new = ranks_from(first, count, zero)
            start, stop = nonzero_span(gaps, count, first, growth)
            softmax(gaps, start, stop, ranks, growth, costs, p)
            mean, span = zero, range(max(start, 0), stop)
            for q in span:
                item, rate = items[q], zero
                if operation == SORT:
                    rate += values[item]
                    sums[q] += p[q] * by_rank
                elif operation == EXPECTATION and backward:
                    rate = (by_rank - columns[i, 0, q]) * (cotangent[i, 0, item] * columns[i, 1, q])
                elif operation == EXPECTATION:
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
            flush_to_items(by_gap, count, items, steepness, out[i, 0])
        for q in range(count):
            if operation == EXPECTATION and not backward:
                mass = total(masses[q])
                out[i, 0, items[q]] = columns[i, 0, q] = total(sums[q]) / mass
                columns[i, 1, q] = 1 / mass
            elif operation == SORT and backward:
                out[i, 0, items[q]] += total(sums[q])
            sums[q] = masses[q] = zero

"""The log of each item's Laplace membership of the top k, with no full sort.

An item above the threshold is at least half a member, so only the best 2k + 1 need an order.
"""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, count_workers, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.elementary import LN2

from .._methods import Laplace
from .._methods._distributions import LOG_ZERO
from .laplace_scans import (
    decay,
    decayed_sums,
    gap_of_threshold,
    locate,
    margin,
    measure_gaps,
    scratch,
    steepness_option,
)
from .order import fill_padding

_QUICKER_TO_SORT = 512  # than to select, for lists up to this length


@Kernel
def _forward(worker: int, workers: int, inputs: Arrays, options: tuple, outputs: Arrays) -> None:
    """`saved` gets each threshold's anchor, offset and 1/τ, and its distance to the nearest item."""
    (x, counts, members, selected), (out, saved), n, room = inputs, outputs, inputs[0].shape[1], options[1]
    values, gaps, decays, ones = scratch(room), scratch(room), scratch(room), scratch(room)
    lower, upper, rest = scratch(room), scratch(room), scratch(n)
    ones[:], like = 1, out.dtype.type  # float32's functions are the quicker
    for i in tasks_of(worker, workers, len(x)):
        count, k, scores, logs = counts[i], members[i], x[i], out[i]
        if k == 0 or k >= count:
            logs[:count] = LOG_ZERO if k == 0 else 0
            continue
        best = min(room, count)
        for q in range(best):
            values[q] = selected[i, n - best + q]
        steepness, lowest = measure_gaps(values, best, options[0], gaps, decays), values[0]
        decayed_sums(decays, best, ones, ones, lower, upper)
        for j in range(n - best):
            rest[j] = (lowest - selected[i, j]) * steepness
        mass = decay(rest, n - best, rest)
        for q in range(1, best + 1):
            lower[q], mass = lower[q] + mass, mass * decays[q]
        gap = gap_of_threshold(best - k, int(best < count), best, lower, upper)
        under, over = values[max(gap - 1, 0)], values[min(gap, best - 1)]
        anchor, offset = locate(best - k, gap, best, values, decays, (lower, upper))
        nearest = min(
            abs(margin(under, anchor, offset, steepness)), abs(margin(over, anchor, offset, steepness))
        )
        saved[i, 0], saved[i, 1], saved[i, 2], saved[i, 3] = anchor, offset, steepness, nearest
        for j in range(count):
            logs[j] = margin(scores[j], anchor, offset, steepness) - LN2
        for j in range(count):
            if logs[j] > -LN2:
                logs[j] = math.log1p(-math.exp(like(-margin(scores[j], anchor, offset, steepness))) / like(2))


@Kernel
def _backward(worker: int, workers: int, inputs: Arrays, options: tuple, outputs: Arrays) -> None:
    (x, counts, members, cotangent), (out, saved) = inputs, outputs
    shares = scratch(x.shape[1])  # of the threshold's movement
    for i in tasks_of(worker, workers, len(x)):
        count, scores, pushes, gradient = counts[i], x[i], cotangent[i], out[i]
        if members[i] == 0 or members[i] >= count:
            continue
        anchor, offset, steepness, nearest, push = saved[i, 0], saved[i, 1], saved[i, 2], saved[i, 3], 0.0
        for j in range(count):
            shares[j] = max(abs(margin(scores[j], anchor, offset, steepness)) - nearest, 0.0)
        mass = decay(shares, count, shares)
        for j in range(count):
            if pushes[j] != 0:
                tail = math.exp(-max(margin(scores[j], anchor, offset, steepness), 0.0))
                gradient[j] = pushes[j] * steepness * tail / (2 - tail)
                push += gradient[j]
        push /= mass
        for j in range(count):
            gradient[j] -= shares[j] * push


def _best_last(rows: Array, best: int) -> Array:
    """A copy in which each row ends in its `best` largest numbers, in rising order."""
    if rows.shape[1] <= _QUICKER_TO_SORT:
        return np.sort(rows, 1)
    rows = np.partition(rows, -best, 1)
    rows[:, -best:].sort(1)
    return rows


def log_top(method: Laplace, operation: str, x: Tensor, count: Tensor, weights: Tensor) -> Linearised:
    scores, counts, flags, (batch, n) = as_array(x), as_array(count).ravel(), as_array(weights), x.shape
    members = fill_padding(flags, counts, 0).sum(1).astype(np.int64)
    members = members.repeat(batch // len(members))
    room = n if method.follows_spread else min(2 * int(members.max()) + 1, n)
    selected = _best_last(fill_padding(scores, counts, -math.inf), room)
    options, saved = (steepness_option(method), room), np.empty((batch, 4))
    workers = count_workers(batch, scores.size / 1000)

    def run(kernel: Kernel, source: Array) -> Tensor:
        out = np.zeros(scores.shape, scores.dtype)
        kernel(workers, (scores, counts, members, source), options, (out, saved))
        return torch.from_numpy(out)

    return run(_forward, selected), lambda cotangent: run(_backward, as_array(cotangent))

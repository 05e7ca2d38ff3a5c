"""The log of each item's Laplace membership of the top k, with no full sort.

An item above the threshold is at least half a member, so only the best 2k + 1 need an order.
"""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, count_workers, helper, inline, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.polynomials import LN2

from .._methods import Laplace
from .._methods._distributions import LOG_ZERO
from .._padding import Packed
from .laplace_scans import (
    Threshold,
    decay,
    decayed_sums,
    gap_of_threshold,
    locate,
    margin,
    measure_gaps,
    move_threshold,
    scratch,
    steepness_option,
)
from .order import fill_padding

_QUICKER_TO_SORT = 512  # than to select, for lists up to this length

Options = tuple[float, int, float]  # as `steepness_option`, how many items are in order, and a loss's scale


@helper
def _workspace(room: int, n: int) -> Arrays:
    ones = scratch(room)
    ones[:] = 1
    return scratch(room), scratch(room), scratch(room), ones, scratch(room), scratch(room), scratch(n)


@inline
def _find_threshold(selected: Array, count: int, k: int, options: Options, work: Arrays) -> Threshold:
    (values, gaps, decays, ones, lower, upper, rest), best, n = work, min(options[1], count), len(selected)
    for q in range(best):
        values[q] = selected[n - best + q]
    steepness, lowest = measure_gaps(values, best, options[0], gaps, decays), values[0]
    decayed_sums(decays, best, ones, ones, lower, upper)
    for j in range(n - best):
        rest[j] = (lowest - selected[j]) * steepness
    mass = decay(rest, n - best, rest)
    for q in range(1, best + 1):
        lower[q], mass = lower[q] + mass, mass * decays[q]
    gap = gap_of_threshold(best - k, int(best < count), best, lower, upper)
    return locate(best - k, gap, best, steepness, (values, decays, lower, upper))


@inline
def _log_membership(score: float, threshold: Threshold) -> tuple[float, float]:
    """And its derivative by the score, with the threshold held."""
    above = margin(score, threshold)
    if above <= 0:
        return above - LN2, threshold[2]
    tail = math.exp(-above) / 2
    return math.log1p(-tail), threshold[2] * tail / (1 - tail)


@Kernel
def _log_top(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    """Given a cotangent, it writes the gradient."""
    (x, counts, members, selected, cotangent), (out,) = inputs, outputs
    work = _workspace(options[1], x.shape[1])
    for i in tasks_of(worker, workers, len(x)):
        count, k, push = counts[i], members[i], 0.0
        if k == 0 or k >= count:
            out[i, :count] = LOG_ZERO if k == 0 and not len(cotangent) else 0
            continue
        threshold = _find_threshold(selected[i], count, k, options, work)
        for j in range(count):
            if not len(cotangent):
                out[i, j] = _log_membership(x[i, j], threshold)[0]
            elif cotangent[i, j] != 0:
                out[i, j] = cotangent[i, j] * _log_membership(x[i, j], threshold)[1]
                push -= out[i, j]
        if len(cotangent):
            move_threshold(x[i], count, threshold, push, work[-1], out[i])


@Kernel
def _top_k_loss(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    """`places` are those of the true classes in the flattened batch."""
    (x, counts, members, selected, places), (losses, gradients), n = inputs, outputs, inputs[0].shape[1]
    work, stop = _workspace(options[1], n), 0
    for i in tasks_of(worker, workers, len(x)):
        first, push = stop, 0.0
        while stop < len(places) and places[stop] < (i + 1) * n:
            first, stop = first + (places[stop] < i * n), stop + 1
        if first == stop or members[i] >= counts[i]:
            continue
        threshold, factor = (
            _find_threshold(selected[i], counts[i], members[i], options, work),
            -options[2] / (stop - first),
        )
        for at in range(first, stop):
            j = places[at] - i * n
            log, slope = _log_membership(x[i, j], threshold)
            losses[i] += factor * log
            gradients[i, j], push = factor * slope, push - factor * slope
        move_threshold(x[i], counts[i], threshold, push, work[-1], gradients[i])


def _best_last(rows: Array, best: int) -> Array:
    """A copy in which each row ends in its `best` largest numbers, in rising order."""
    if rows.shape[1] <= _QUICKER_TO_SORT:
        return np.sort(rows, 1)
    rows = np.partition(rows, -best, 1)
    rows[:, -best:].sort(1)
    return rows


def _prepare(
    method: Laplace, x: Tensor, count: Tensor, members: Array, scale: float
) -> tuple[int, Arrays, Options]:
    scores, counts, (batch, n) = as_array(x), as_array(count).ravel(), x.shape
    room = n if method.follows_spread else min(2 * int(members.max()) + 1, n)
    inputs = scores, counts, members, _best_last(fill_padding(scores, counts, -math.inf), room)
    return count_workers(batch, scores.size / 1000), inputs, (steepness_option(method), room, scale)


def log_top(method: Laplace, operation: str, x: Tensor, count: Tensor, weights: Tensor) -> Linearised:
    members = fill_padding(as_array(weights), as_array(count).ravel(), 0).sum(1).astype(np.int64)
    workers, inputs, options = _prepare(method, x, count, members.repeat(len(x) // len(members)), 1.0)

    def run(cotangent: Array) -> Tensor:
        out = np.zeros_like(inputs[0])
        _log_top(workers, (*inputs, cotangent), options, (out,))
        return torch.from_numpy(out)

    return run(inputs[0][:0]), lambda cotangent: run(as_array(cotangent))


def top_k_loss(method: Laplace, lists: Packed, true: Tensor, k: int, scale: float) -> tuple[Tensor, Tensor]:
    workers, inputs, options = _prepare(method, lists.x, lists.count, np.full(len(true), k, np.int64), scale)
    losses, gradients = np.zeros(len(true), inputs[0].dtype), np.zeros(true.shape, inputs[0].dtype)
    _top_k_loss(workers, (*inputs, np.flatnonzero(as_array(true))), options, (losses, gradients))
    return torch.from_numpy(losses), torch.from_numpy(gradients)

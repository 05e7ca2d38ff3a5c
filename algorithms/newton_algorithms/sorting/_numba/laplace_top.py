"""Each item's Laplace membership of the top k, its log, and `TopKLoss`, with no full sort.

An item above the threshold is at least half a member, so only the best 2k + 1 need an order.
"""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised
from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, inline, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import total
from newton_losses._core.simd.lanes import constant, where, zeros
from newton_losses._core.simd.polynomials import LN2

from .._methods import Laplace
from .._methods._distributions import LOG_ZERO
from .._padding import Lists
from .._request import Request
from .laplace_scans import (
    DECAYS,
    LOWER,
    MEASURED_ROWS,
    VALUES,
    Threshold,
    decay,
    default_steepness,
    distance,
    flush,
    locate,
    margin,
    measure,
    share_of,
    share_threshold,
    steepness_option,
)
from .lists import optional_array
from .order import fill_padding, largest
from .spread import factor_of
from .workspace import read_row, vectors_for, workspace

_QUICKER_TO_SORT = 2000  # than to select the quartiles, for lists up to this length

SCORES, SHARES, RESULT, ROWS = range(4)  # by item


@borrowing
def find_threshold(
    rows: Array, n: int, count: int, k: int, steepness: float, work: Array, indices: Array
) -> tuple[Threshold, float]:
    """And what `share_threshold` gives. `count` of the n scores are finite, and the others −∞."""
    scores, shares, best = as_lanes(rows[SCORES]), as_lanes(rows[SHARES]), min(2 * k + 1, count)
    hits = indices[1, : largest(rows[SCORES], n, best, indices[0], indices[1], work[VALUES])]
    measure(work, best, steepness)
    lowest, masses, sums = work[VALUES, 0], constant(work, 0), constant(work, 0)
    for v in range(vectors_for(n)):
        shares[v] = share = decay(np.maximum((lowest - scores[v]) * steepness, 0))
        masses += share
    mass = total(masses) - best  # of the other items, at the lowest of the best
    for q in range(1, best + 1):
        work[LOWER, q], mass = work[LOWER, q] + mass, mass * work[DECAYS, q]
    threshold = locate(work, best, best - k, np.intp(best < count), steepness)[1]
    for v in hits:  # the other shares lack only a factor, which spares each item a second exponential
        shares[v] = constant(work, 0)
    factor = math.exp(threshold[3] - distance(work, lowest, threshold))
    for v in range(vectors_for(n)):
        shares[v] = share = flush(shares[v] * factor)
        sums += share
    for v in hits:
        shares[v] = share = share_of(scores[v], threshold)
        sums += share
    return threshold, total(sums)


@inline
def _log_membership(score: float, threshold: Threshold) -> tuple[float, float]:
    """And its derivative by the score, with the threshold held."""
    above = margin(score, threshold)
    if above <= 0:
        return above - LN2, threshold[2]
    tail = math.exp(-above) / 2
    return math.log1p(-tail), threshold[2] * tail / (1 - tail)


@borrowing
def memberships(rows: Array, count: int, threshold: Threshold, logs: bool) -> None:
    scores, shares, peak = as_lanes(rows[SCORES]), as_lanes(rows[SHARES]), math.exp(-threshold[3]) / 2
    for j in range(count if logs else 0):
        rows[RESULT, j] = _log_membership(rows[SCORES, j], threshold)[0]
    for v in range(0 if logs else vectors_for(count)):
        tails = shares[v] * peak
        as_lanes(rows[RESULT])[v] = where(margin(scores[v], threshold) > 0, 1 - tails, tails)


@borrowing
def pull_back(rows: Array, count: int, threshold: Threshold, mass: float, logs: bool) -> None:
    """Turn the cotangent in `RESULT` into the gradient, given the `SHARES` and their sum."""
    scores, shares, pushes = as_lanes(rows[SCORES]), as_lanes(rows[SHARES]), as_lanes(rows[RESULT])
    slope, sums = math.exp(-threshold[3]) / 2 * threshold[2], constant(rows, 0)
    for j in range(count if logs else 0):
        if rows[RESULT, j] != 0:
            rows[RESULT, j] *= _log_membership(rows[SCORES, j], threshold)[1]
    for v in range(vectors_for(count)):
        pushes[v] = push = where(
            scores[v] > -math.inf, pushes[v] if logs else pushes[v] * shares[v] * slope, 0
        )
        sums += push
    moved = total(sums) / mass
    for v in range(vectors_for(count)):
        pushes[v] -= shares[v] * moved


@Kernel
def _top(worker: int, workers: int, inputs: Arrays, options: tuple[float, bool], outputs: Arrays) -> None:
    """Given a cotangent, it writes the gradient, from the thresholds that it found before."""
    (x, counts, weights, quartiles, cotangent), (steepness, logs), (out, saved) = inputs, options, outputs
    rows, backward, no_mask = (
        workspace(ROWS, x.shape[1], 0.0),
        len(cotangent) > 0,
        zeros((0, 0), np.bool_(0)),
    )
    work, indices = workspace(MEASURED_ROWS, 0, 0.0), workspace(2, 0 if backward else x.shape[1], 0)
    for i in tasks_of(worker, workers, len(x)):
        count, k, flags = counts[i], 0, weights[min(i, len(weights) - 1)]
        for r in range(count):
            k += flags[r] > 0
        if k == 0 or k == count:
            for j in range(0 if backward else count):
                out[i, j] = (0 if k else LOG_ZERO) if logs else k > 0
            continue
        read_row(x, no_mask, i, count, rows[SCORES])
        if backward:
            for j in range(count):
                rows[RESULT, j] = cotangent[i, j]
            threshold = saved[i, 0], saved[i, 1], saved[i, 2], saved[i, 3]
            pull_back(
                rows, count, threshold, share_threshold(rows[SCORES], count, threshold, rows[SHARES]), logs
            )
        else:
            if work.shape[1] <= min(2 * k + 1, count):
                work = workspace(MEASURED_ROWS, 2 * k + 1, 0.0)
            rate = steepness if steepness else default_steepness(quartiles[i], count)
            threshold = find_threshold(rows, count, count, k, rate, work, indices)[0]
            saved[i, 0], saved[i, 1], saved[i, 2], saved[i, 3] = threshold
            memberships(rows, count, threshold, logs)
        for j in range(count):
            out[i, j] = rows[RESULT, j]


def _with_quartiles_in_place(scores: Array, counts: Array) -> Array:
    n, rows = scores.shape[1], fill_padding(scores, counts)
    if n <= _QUICKER_TO_SORT or rows is not scores:
        return np.sort(rows, 1)
    rows = np.partition(rows, n // 4, 1)  # asking for both at once would forgo NumPy's vectorised selection
    rows[:, n // 4 + 1 :].partition(-1 - n // 4, 1)
    return rows


def operate(method: Laplace, operation: str, x: Tensor, count: Tensor, weights: Tensor) -> Linearised:
    """For weights of 0 and 1."""
    scores, counts = as_array(x), count.numpy().ravel()
    inputs, options = (scores, counts, as_array(weights)), (steepness_option(method), operation == "log_top")
    workers, thresholds = count_workers(len(scores), scores.size / 500), np.empty((len(scores), 4))

    def run(quartiles: Array, cotangent: Array) -> Tensor:
        out = np.zeros(scores.shape, scores.dtype)
        _top(workers, (*inputs, quartiles, cotangent), options, (out, thresholds))
        return torch.from_numpy(out)

    result = run(_with_quartiles_in_place(scores, counts) if method.follows_spread else scores, scores[:0])
    return result, lambda cotangent: run(scores, as_array(cotangent))


@Kernel
def _top_k_loss(worker: int, workers: int, inputs: Arrays, options: tuple, outputs: Arrays) -> None:
    """`places` are those of the true classes in the flattened batch."""
    (x, mask, weights, places), (k, steepness, standardise, scale) = inputs, options
    (losses, gradients, declined), n, stop = outputs, x.shape[1], 0
    rows, work = workspace(RESULT, n, 0.0), workspace(MEASURED_ROWS, min(2 * k + 1, n), 0.0)
    scores, shares, indices = rows[SCORES], rows[SHARES], workspace(2, n, 0)
    for i in tasks_of(worker, workers, len(x)):
        first, loss, push = stop, 0.0, 0.0
        while stop < len(places) and places[stop] < (i + 1) * n:
            first, stop = first + (places[stop] < i * n), stop + 1
        count = read_row(x, mask, i, n, scores)
        factor = factor_of(scores, n) if standardise else 1.0
        for at in range(first, stop):
            count = count if abs(scores[places[at] - i * n]) * factor <= np.finfo(x.dtype).max else -1
        if count < 0:
            declined[0] = True
            return
        if first == stop or k >= count:
            losses[i] = 0
            for j in range(n if len(gradients) else 0):
                gradients[i, j] = 0
            continue
        threshold, mass = find_threshold(rows, n, count, k, steepness * factor, work, indices)
        for at in range(first, stop):
            j = places[at] - i * n
            log, slope = _log_membership(scores[j], threshold)
            weight = weights[i, j] if len(weights) else 1.0
            loss, push = loss - weight * log, push + weight * slope
        share = scale / (stop - first)
        losses[i] = loss * share
        if len(gradients):
            push *= share / mass
            for j in range(n):
                gradients[i, j] = shares[j] * push
            for at in range(first, stop):
                j = places[at] - i * n
                weight = weights[i, j] if len(weights) else 1.0
                gradients[i, j] = shares[j] * push - weight * share * _log_membership(scores[j], threshold)[1]


def top_k_loss(method: Laplace, lists: Lists, k: int, request: Request) -> tuple[Tensor, Tensor] | None:
    """Labels are flags. None for a NaN, +∞, or a true class at −∞; any other −∞ acts as padding does."""
    if method.follows_spread:
        return None
    scores, mask = as_array(lists[0]), optional_array(lists[2], np.bool_)
    true = as_array(lists[1]) & mask if len(mask) else as_array(lists[1])
    inputs = scores, mask, optional_array(request.weights, scores.dtype), true.ravel().nonzero()[0]
    (batch, n), declined = scores.shape, np.zeros(1, np.bool_)
    losses, gradients = (
        np.empty(batch, scores.dtype),
        np.empty((batch if request.order else 0, n), scores.dtype),
    )
    options = min(int(k), n), 1 / method.temperature, request.standardise, request.scale
    _top_k_loss(count_workers(batch, batch * (n / 800 + 0.3)), inputs, options, (losses, gradients, declined))
    return None if declined[0] else (torch.from_numpy(losses), torch.from_numpy(gradients))

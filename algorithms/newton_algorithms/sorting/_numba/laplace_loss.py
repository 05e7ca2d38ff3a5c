"""`RankingLoss` on Laplace's matrix, and its gradient, one row of P at a time.

Items stand in the order of their labels, so that each group is a span. The right group, and all but a
dominant wrong one, can have a tiny mass, so their entries are taken relative to their largest.
"""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, inline, tasks_of
from newton_losses._core.simd import Array, Arrays, Vector
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import least, log, negative_log, total
from newton_losses._core.simd.lanes import WIDTH, constant, lane, where, zeros

from .._methods import Laplace
from .._methods._laplace import WIDE_GAP
from .._methods._softmax import LARGEST_GAP
from .._padding import Lists
from .laplace_scans import (
    MEASURED_ROWS,
    VALUES,
    Threshold,
    decay,
    locate,
    margin,
    measure,
    share_threshold,
    steepness_option,
)
from .lists import find_groups, item_weights, read_labels, weigh_groups
from .softmax_rows import sort_list
from .workspace import vectors_for, workspace

# Rows by item. `_FIRST` is 1 for the first of each group, and `_WEIGHT` is its group's. An entry of P is its
# factor times e^−cost, and so are the densities at the row's lower and upper threshold. `_SHARES` and the row
# after it take turns to hold the shares in those thresholds.
_SCORES, _GROUPS, _FIRST, _WEIGHT, _GRADIENT = range(5)
_COST, _DECAY, _FACTOR, _AT_LOWER, _AT_UPPER, _MASS, _SHARES = range(5, 12)
# Rows of integers.
_ITEMS, _ORDER, _LOWER_LABELS, _SIZES, _TIED, _INDEX_ROWS = range(6)

Terms = tuple[float, float, float]  # a loss, and its derivatives by the row's lower and upper threshold


@borrowing
def _fill_row(rows: Array, count: int, r: int, lower: Threshold, upper: Threshold, width: float) -> None:
    leak, zero = math.exp(-width) / 2, constant(rows, 0)
    lower_peak, upper_peak = math.exp(-lower[3]) / 2, math.exp(-upper[3]) / 2
    for v in range(vectors_for(count)):
        x = as_lanes(rows[_SCORES])[v]
        below = margin(x, lower) if r else zero + LARGEST_GAP
        above = margin(x, upper) if r < count - 1 else zero - LARGEST_GAP
        at_lower, at_upper = (
            as_lanes(rows[_SHARES + r % 2])[v] * lower_peak,
            as_lanes(rows[_SHARES + 1 - r % 2])[v] * upper_peak,
        )
        cost = np.maximum(np.maximum(0 - below, above), 0)
        factor = where(cost > 0, 0.5 - leak, 1 - at_lower - at_upper)
        decayed = where(cost > 0, 2 * where(below < 0, at_lower, at_upper), where(x > -math.inf, zero + 1, 0))
        as_lanes(rows[_COST])[v], as_lanes(rows[_FACTOR])[v], as_lanes(rows[_DECAY])[v] = (
            cost,
            factor,
            decayed,
        )
        as_lanes(rows[_AT_LOWER])[v] = where(cost > 0, where(below < 0, zero + 0.5, leak), at_lower)
        as_lanes(rows[_AT_UPPER])[v] = where(cost > 0, where(below < 0, zero + leak, 0.5), at_upper)
        as_lanes(rows[_MASS])[v] = factor * decayed


@inline
def _push(rows: Array, v: int, rates: Vector, by_lower: Vector, by_upper: Vector) -> tuple[Vector, Vector]:
    """Add the effect of these derivatives by the entries' factors."""
    at_lower, at_upper = rates * as_lanes(rows[_AT_LOWER])[v], rates * as_lanes(rows[_AT_UPPER])[v]
    as_lanes(rows[_GRADIENT])[v] += at_lower - at_upper
    return by_lower - at_lower, by_upper + at_upper


@borrowing
def _small_wrong_groups(rows: Array, count: int, right: int, weighted: bool) -> tuple[Terms, int]:
    """−Σ log(1 − M), but for a group that dominates the row. It also names that group, or else gives −1."""
    any_wrong = losses = by_lower = by_upper = dominant = constant(rows, 0)
    for v in range(vectors_for(count)):
        groups, mass = as_lanes(rows[_GROUPS])[v], as_lanes(rows[_MASS])[v]
        dominant = where((groups != right) & (mass > 0.75), 0 - (groups + 1), dominant)
        is_small = (groups != right) & (mass <= 0.75)
        small, weights = where(is_small, mass * as_lanes(rows[_FIRST])[v], 0), as_lanes(rows[_WEIGHT])[v]
        if weighted:  # then the complements cannot share one logarithm
            losses += weights * negative_log(log(1 - small), small)
        else:
            any_wrong += small * (1 - any_wrong)
        rates = where(is_small, weights * as_lanes(rows[_DECAY])[v] / (1 - mass), 0)
        by_lower, by_upper = _push(rows, v, rates, by_lower, by_upper)
    wrong = 0.0
    for at in range(WIDTH):
        wrong += lane(any_wrong, at) * (1 - wrong)
    return (total(losses) - math.log1p(-wrong), total(by_lower), total(by_upper)), int(-least(dominant)) - 1


@borrowing
def _set_of(rows: Array, start: int, stop: int, group: int, within: bool) -> Terms:
    """−log of the mass within a group, or else outside it. All that lies between `start` and `stop`."""
    mass = by_lower = by_upper = constant(rows, 0)
    floors, costs, span = mass + math.inf, as_lanes(rows[_MASS]), range(start // WIDTH, vectors_for(stop))
    for v in span:
        groups = as_lanes(rows[_GROUPS])[v]
        is_member = groups == group if within else (groups != group) & (groups >= 0)
        costs[v] = where(is_member, as_lanes(rows[_COST])[v], math.inf)
        floors = np.minimum(floors, costs[v])
    floor = least(floors)
    for v in span:
        costs[v] = decay(costs[v] - floor)
        mass += costs[v] * as_lanes(rows[_FACTOR])[v]
    weight, inverse = rows[_WEIGHT, group], 1 / total(mass)
    for v in span:
        by_lower, by_upper = _push(rows, v, costs[v] * (-weight * inverse), by_lower, by_upper)
    return weight * (floor + math.log(inverse)), total(by_lower), total(by_upper)


@borrowing
def _row_loss(rows: Array, indices: Array, count: int, tied: int, right: int, weighted: bool) -> Terms:
    for t in range(tied):
        first, mass = indices[_TIED, t], 0.0
        masses = rows[_MASS, first : first + indices[_SIZES, first]]
        for j in range(len(masses)):
            mass += masses[j]
        for j in range(len(masses)):
            masses[j] = mass
    a, dominant = _small_wrong_groups(rows, count, right, weighted)
    b = _set_of(rows, right, right + indices[_SIZES, right], right, np.bool_(True))
    c = _set_of(rows, np.intp(0), count, dominant, np.bool_(False)) if dominant >= 0 else (0.0, 0.0, 0.0)
    return a[0] + b[0] + c[0], a[1] + b[1] + c[1], a[2] + b[2] + c[2]


@borrowing
def _list_loss(
    rows: Array, indices: Array, work: Array, count: int, tied: int, steepness: float, weighted: bool
) -> float:
    """It leaves the gradient, in temperatures, in `rows`."""
    lower = upper = end = (0.0, 0.0, 0.0, math.inf)
    gap, right, loss, push, lower_sum, upper_sum = np.intp(0), np.intp(0), 0.0, 0.0, 1.0, 1.0
    for r in range(count):
        lower, upper, lower_sum, width = upper, end, upper_sum, WIDE_GAP
        if r < count - 1:
            gap, upper = locate(work, count, r + 1, gap, steepness)
            upper_sum = share_threshold(rows[_SCORES], count, upper, rows[_SHARES + 1 - r % 2])
            width = margin(upper[0], lower) + upper[1] if r else width
        _fill_row(rows, count, r, lower, upper, width)
        right = np.intp(r) if indices[_SIZES, r] else right
        term, by_lower, by_upper = _row_loss(rows, indices, count, tied, right, weighted)
        for v in range(vectors_for(count) if r else 0):
            as_lanes(rows[_GRADIENT])[v] += as_lanes(rows[_SHARES + r % 2])[v] * (
                (push + by_lower) / lower_sum
            )
        loss, push = loss + term, by_upper
    return loss


@borrowing
def _arrange(scores: Array, means: Array, rows: Array, indices: Array, count: int) -> int:
    """Lay the items out by group, and note each one's place. Returns how many groups have ties."""
    tied = 0
    for j in range(rows.shape[1]):
        rows[_SCORES, j], rows[_GROUPS, j], rows[_GRADIENT, j], indices[_SIZES, j] = -math.inf, -1, 0, 0
    for j in range(count):
        group = indices[_LOWER_LABELS, j]
        place = indices[_LOWER_LABELS, j] = group + indices[_SIZES, group]
        rows[_SCORES, place], rows[_GROUPS, place] = scores[indices[_ITEMS, j]], group
        rows[_FIRST, place], indices[_TIED, tied] = place == group, group
        rows[_WEIGHT, place] = means[group] if len(means) else 1.0
        indices[_SIZES, group] += 1
        tied += indices[_SIZES, group] == 2
    return tied


@Kernel
def _laplace_loss(worker: int, workers: int, lists: Arrays, options: tuple, outputs: Arrays) -> None:
    x, n, (losses, gradients) = lists[0], lists[0].shape[1], outputs
    work, rows = workspace(MEASURED_ROWS, n, 0.0), workspace(_SHARES + 2, n, 0.0)
    indices, means, weighted = (
        workspace(_INDEX_ROWS, n, 0),
        zeros(lists[4].shape[1], 0.0),
        lists[4].shape[1] > 0,
    )
    items, order, places = indices[_ITEMS, :n], indices[_ORDER], indices[_LOWER_LABELS]
    for i in tasks_of(worker, workers, len(x)):
        count = find_groups(lists, i, items, places, work[VALUES], gradients)
        losses[i] = math.nan if count < 0 else 0
        if count <= 0:
            continue
        if weighted:
            weigh_groups(lists[4][i], items, places, count, means)
        tied = _arrange(x[i], means, rows, indices, count)
        sort_list(rows[_SCORES], count, 1.0, order, work[VALUES])
        for q in range(count):
            work[VALUES, q] = rows[_SCORES, order[q]]
        steepness, scale = measure(work, count, options[0]), options[1] / count**2
        losses[i] = _list_loss(rows, indices, work, count, tied, steepness, weighted) * scale
        for j in range(count):
            gradients[i, items[j]] = rows[_GRADIENT, places[j]] * steepness * scale


def ranking_loss(method: Laplace, lists: Lists, gradient: bool, scale: float, *weights: Tensor) -> tuple:
    """It has no Hessian, and so gives None for one."""
    scores, (batch, n) = as_array(lists[0]), lists[0].shape
    counts, losses, gradients = (
        np.empty(batch, np.int64),
        np.empty(batch, scores.dtype),
        np.zeros((batch, n), scores.dtype),
    )
    arrays, workers = (
        (scores, *read_labels(*lists[1:]), counts, item_weights(weights, batch)),
        count_workers(batch, scores.size * (n / 500 + 0.1)),
    )
    _laplace_loss(workers, arrays, (steepness_option(method), scale), (losses, gradients))
    return torch.from_numpy(losses), torch.from_numpy(gradients), None, torch.from_numpy(counts)

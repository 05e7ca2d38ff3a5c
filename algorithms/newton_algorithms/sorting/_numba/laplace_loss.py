"""`RankingLoss` on Laplace's matrix, and its gradient: one row of P at a time, in logarithms."""

import math

import numpy as np
import torch

from newton_losses._core.launcher import Kernel, as_array, count_workers, helper, inline, tasks_of
from newton_losses._core.simd import Array, Arrays
from newton_losses._core.simd.lanes import zeros

from .._methods import Laplace
from .._methods._laplace import WIDE_GAP
from .._methods._softmax import LARGEST_GAP
from .._padding import Lists
from .laplace_scans import (
    decayed_sums,
    gap_of_threshold,
    locate,
    margin,
    measure_gaps,
    move_threshold,
    scratch,
    steepness_option,
)
from .lists import find_groups, read_labels
from .softmax_rows import sort_list


@inline
def _log_entry(below: float, above: float, log_band: float) -> float:
    """log P of an item with these margins over its row's thresholds. `log_band` is log ½(1 − e^−width)."""
    if below > 0 > above:
        return math.log(-(math.expm1(-below) + math.expm1(above)) / 2)
    return min(below, -above) + log_band


@helper
def _log_sum(log_p: Array, groups: Array, count: int, group: int, inside: bool) -> float:
    """The log of a row's mass on a group, or else on all the others."""
    top, mass = -math.inf, 0.0
    for q in range(count):
        top = max(top, log_p[q]) if (groups[q] == group) == inside else top
    for q in range(count):
        mass += math.exp(log_p[q] - top) if (groups[q] == group) == inside else 0.0
    return top + math.log(mass)


@helper
def _row_loss(log_p: Array, groups: Array, count: int, right: int, masses: Array, by_log_p: Array) -> float:
    """A row's cross-entropy. Fills in its derivatives by log P."""
    for g in range(count):
        masses[g] = 0
    for q in range(count):
        by_log_p[q] = math.exp(log_p[q])
        masses[groups[q]] += by_log_p[q]
    log_right, dominant, log_rest, complements = _log_sum(log_p, groups, count, right, True), -1, 0.0, 0.0
    for g in range(count):
        if g != right and masses[g] > 0.75:  # 1 − M would cancel, so add up the row's other entries
            dominant, log_rest = g, _log_sum(log_p, groups, count, g, False)
        elif g != right and masses[g] > 0:
            complements += math.log1p(-masses[g])
    for q in range(count):
        g = groups[q]
        by_log_p[q] = (
            -math.exp(log_p[q] - log_right)
            if g == right
            else 0.0
            if g == dominant
            else by_log_p[q] / (1 - masses[g])
        )
        if dominant >= 0 and g != dominant:
            by_log_p[q] -= math.exp(log_p[q] - log_rest)
    return -(log_right + log_rest + complements)


@Kernel
def _laplace_loss(worker: int, workers: int, lists: Arrays, options: tuple, outputs: Arrays) -> None:
    x, n, (losses, gradients) = lists[0], lists[0].shape[1], outputs
    items, order, by_item, groups, sizes = zeros(n, 0), zeros(n, 0), zeros(n, 0), zeros(n, 0), zeros(n, 0)
    values, gaps, decays, ones, work = scratch(n), scratch(n), scratch(n), scratch(n), scratch(n)
    lower, upper, below, above = scratch(n), scratch(n), scratch(n), scratch(n)
    log_p, by_log_p, gradient, ones[:] = scratch(n), scratch(n), scratch(n), 1
    for i in tasks_of(worker, workers, len(x)):
        count = find_groups(lists, i, items, by_item, work, gradients)
        losses[i] = math.nan if count < 0 else 0
        if count <= 0:
            continue
        for j in range(count):
            work[j], sizes[j], gradient[j], below[j] = x[i, items[j]], 0, 0, LARGEST_GAP
        sort_list(work, count, 1.0, order, gaps)
        for q in range(count):
            values[q], groups[q] = work[order[q]], by_item[order[q]]
            sizes[groups[q]] += 1
        steepness = measure_gaps(values, count, options[0], gaps, decays)
        decayed_sums(decays, count, ones, ones, lower, upper)
        gap, right, loss, push_below, threshold = 0, 0, 0.0, 0.0, (0.0, 0.0, 0.0, 0.0)
        for r in range(count):
            width, right, push_above, before = WIDE_GAP, r if sizes[r] else right, 0.0, threshold
            if r < count - 1:
                gap = gap_of_threshold(r + 1, gap, count, lower, upper)
                threshold = locate(r + 1, gap, count, steepness, (values, decays, lower, upper))
                width = margin(threshold[0], before) + threshold[1] if r else width
            for q in range(count):
                above[q] = margin(values[q], threshold) if r < count - 1 else -LARGEST_GAP
            band, leak = -math.expm1(-width), math.exp(-width)
            for q in range(count):
                log_p[q] = _log_entry(below[q], above[q], math.log(band / 2))
            loss += _row_loss(log_p, groups, count, right, work, by_log_p)
            for q in range(count):  # the densities at the two thresholds, each over P
                at_below, at_above = (1 / band, leak / band) if below[q] <= 0 else (leak / band, 1 / band)
                if below[q] > 0 > above[q]:
                    at_below, at_above = math.exp(-below[q] - log_p[q]) / 2, math.exp(above[q] - log_p[q]) / 2
                gradient[q] += by_log_p[q] * (at_below - at_above)
                push_below, push_above = (
                    push_below - by_log_p[q] * at_below,
                    push_above + by_log_p[q] * at_above,
                )
            if r:
                move_threshold(values, count, before, push_below, work, gradient)
            below, above, push_below = above, below, push_above
        scale = options[1] / count**2
        losses[i] = loss * scale
        for q in range(count):
            gradients[i, items[order[q]]] = gradient[q] * steepness * scale


def ranking_loss(method: Laplace, lists: Lists, gradient: bool, scale: float) -> tuple:
    """It has no Hessian, and so gives None for one."""
    scores, (batch, n) = as_array(lists[0]), lists[0].shape
    counts, outputs = np.empty(batch, np.int64), (np.empty(batch), np.zeros((batch, n)))
    arrays = scores.astype(np.float64), *read_labels(*lists[1:]), counts, outputs[0]
    _laplace_loss(
        count_workers(batch, batch * n * n * 0.02), arrays, (steepness_option(method), scale), outputs
    )
    losses, gradients = (torch.from_numpy(array.astype(scores.dtype)) for array in outputs)
    return losses, gradients, None, torch.from_numpy(counts)

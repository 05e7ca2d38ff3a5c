"""The ranking loss of NeuralSort and SoftSort with its gradient and Hessian, in closed form.

Each term of a row is −log of the mass of a set S: the right group, or all but one wrong group. Its gradient
by the logits is q = p − p(·|S). With G the sum of these, the row's Hessian is Σ qqᵀ + diag G − pGᵀ − Gpᵀ.
Two sets can have a tiny mass, so they get a softmax of their own: the right group, and all but the favourite.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from ..._jit import Kernel, jit
from ..._lanes.elementary import exp, helper, log, surprise, total
from ..._lanes.vector import WIDTH, where, zero_for, zeros
from .labels import read_list
from .softmax_rows import add_by_gap, drain_to_items, ranks_from, softmax, sort_list, tolls


class _Row(NamedTuple):
    """By position, except for the last two, which are by group and zero for the two special ones."""

    p: Any
    right: Any  # q of the right group
    rest: Any  # q of all but the favourite
    gradient: Any
    inverse: Any  # 1/(1 − mass)
    odds: Any  # mass/(1 − mass)


@helper
def _condition(costs: Any, p: Any, groups: Any, count: int, group: Any, within: bool, q: Any) -> Any:
    """For the set within or outside `group`: fill q, and return log Σ exp(−cost) and the mass left out."""
    left_out = partition = group * 0
    floor = left_out + math.inf
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        floor = where(inside, np.minimum(floor, costs[j]), floor)
        left_out += where(inside, 0, p[j])
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        q[j] = where(inside, exp(floor - costs[j]), 0)
        partition += q[j]
    scale = left_out / partition
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        q[j] = where(inside, 0 - q[j] * scale, p[j])
    return log(partition) - floor, left_out


@helper
def _row_loss(costs: Any, partition: Any, groups: Any, count: int, ranks: Any, row: _Row) -> Any:
    """Fill `row` from its probabilities, and return the sum of its cross-entropies."""
    p, right, rest, gradient, inverse, odds = row
    owner = favourite = zero = ranks * 0
    for j in range(count):
        owner = where(ranks >= groups[j], np.maximum(owner, groups[j]), owner)
        favourite = where(ranks == j, groups[j], favourite)
        odds[j] = zero
    usurper, log_partition = where(favourite == owner, -1, favourite), log(partition)
    log_sum, left_out = _condition(costs, p, groups, count, owner, np.bool_(True), right)
    loss = surprise(log_sum - log_partition, left_out)
    log_sum, left_out = _condition(costs, p, groups, count, usurper, np.bool_(False), rest)
    loss += surprise(log_sum - log_partition, left_out)
    for j in range(count):
        odds[groups[j]] += p[j]
    spared, unspared, all_odds = zero + 1, zero, zero
    for g in range(count):
        special = (owner == g) | (favourite == g)
        mass = where(special, 0, odds[g])
        inverse[g] = where(special, 0, 1 / (1 - mass))
        odds[g] = mass * inverse[g]
        unspared += mass * spared
        spared *= 1 - mass
        all_odds += odds[g]
    for j in range(count):
        gradient[j] = right[j] + rest[j] + p[j] * (inverse[groups[j]] - all_odds)
    return loss + surprise(log(spared), unspared)


@helper
def _widen_gap(row: _Row, groups: Any, count: int, t: int, toll: Any, by_group: Any, product: Any) -> None:
    """The row's Hessian times the change of its logits with gap t, which is a step of height `toll`."""
    p, right, rest, gradient, inverse, odds = row
    below = above = along_right = along_rest = along_p = zero = toll * 0
    for j in range(count):
        by_group[j] = zero
        if j > t:
            above += p[j]
        else:
            below += p[j]
    for j in range(count):
        product[j] = change = toll * (0 - below if j > t else above)  # centred under p
        by_group[groups[j]] += p[j] * change
        along_right += right[j] * change
        along_rest += rest[j] * change
        along_p += gradient[j] * change
    for g in range(count):
        along_p += odds[g] * inverse[g] * by_group[g]
        by_group[g] *= inverse[g] * inverse[g]
    for j in range(count):
        special = right[j] * along_right + rest[j] * along_rest
        product[j] = gradient[j] * product[j] + special + p[j] * (by_group[groups[j]] - along_p)


@jit()
def _run(worker: int, lists: Any, growth: float, steepness: float, results: Any) -> None:
    scores, labels, mask, weights = lists
    losses, gradients, halves = results
    n, m, zero = scores.shape[1], halves.shape[1], zero_for(scores)
    row = _Row(zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero))
    costs, by_group, product = zeros(n, zero), zeros(n, zero), zeros(n, zero)
    by_gap, by_gaps = zeros(n, zero), zeros((m, m), zero)
    found, lower, items, groups = zeros(n, 0), zeros(n, 0), zeros(n, 0), zeros(n, np.uintp(0))
    values, gaps = zeros(n, 0.0), zeros(n, scores[0, 0])
    for i in range(worker * len(scores) // len(halves), (worker + 1) * len(scores) // len(halves)):
        count = read_list(scores[i], labels[i], mask[i], found, lower, values)
        for j in range(count):
            values[j] = scores[i, found[j]]
        sort_list(values, count, steepness, items, gaps)
        for j in range(count):
            items[j], groups[j] = found[items[j]], lower[items[j]]
        loss, scale, curved = zero, 1 / max(count * count, 1), m > 0 and weights[i] != 0
        for first in range(0, count, WIDTH):
            ranks, new = ranks_from(first, count, zero)
            partition = softmax(gaps, 0, count, ranks, growth, costs, row.p)
            loss += where(new, _row_loss(costs, partition, groups, count, ranks, row), 0)
            add_by_gap(row.gradient, 0, count, ranks, new, growth, by_gap)
            for t in range(count - 1 if curved else 0):
                above, below = tolls(ranks, t, growth)
                _widen_gap(row, groups, count, t, above - below, by_group, product)
                add_by_gap(product, 0, count, ranks, new, growth, by_gaps[t])
        losses[i] = math.nan if count < 0 else total(loss) * scale
        if len(gradients):
            drain_to_items(by_gap, count, items, scale * steepness, gradients[i])
        for t in range(count - 1 if curved else 0):
            by_item = zeros(n, 0.0)
            drain_to_items(
                by_gaps[t], count, items, 0.5 * weights[i] * scale * steepness * steepness, by_item
            )
            for j in range(n):
                halves[worker, items[t], j] -= by_item[j]
                halves[worker, items[t + 1], j] += by_item[j]


@Kernel
def softmax_loss(
    scores: Any, labels: Any, mask: Any, weights: Any, losses: Any, gradients: Any, halves: Any,
    growth: float, steepness: float,
) -> None:  # fmt: skip
    for worker in prange(len(halves)):
        _run(np.intp(worker), (scores, labels, mask, weights), growth, steepness, (losses, gradients, halves))

"""The ranking loss of NeuralSort and SoftSort with its gradient and Hessian, in closed form.

Each term of a row is −log of the mass of a set S: the right group, or all but one wrong group. Its gradient
by the logits is q = p − p(·|S). With G the sum of these, the row's Hessian is Σ qqᵀ + diag G − pGᵀ − Gpᵀ.
Two sets can have a tiny mass, so they get a softmax of their own: the right group, and all but the likeliest.
"""

import math
from typing import NamedTuple

import numpy as np

from newton_losses._core.launcher import Kernel, borrowing, tasks_of
from newton_losses._core.simd import Array, Arrays, Vector, Vectors
from newton_losses._core.simd.elementary import exp_of_minus, log, negative_log, total
from newton_losses._core.simd.lanes import WIDTH, constant, where, zeros

from .lists import find_groups, weigh_groups
from .softmax_rows import add_by_gap, flush_to_items, gap_weights, ranks_from, softmax, sort_list


class _Row(NamedTuple):
    """By position, except for the last two, which are by group and zero for the two special ones."""

    p: Vectors
    right: Vectors  # q of the right group
    rest: Vectors  # q of all but the likeliest
    gradient: Vectors
    inverse: Vectors  # 1/(1 − mass)
    odds: Vectors  # mass/(1 − mass)


@borrowing
def _condition(
    costs: Vectors, p: Vectors, groups: Array, count: int, group: Vector, within: bool, q: Vectors
) -> tuple[Vector, Vector]:
    """For the set within or outside `group`: fill q, and return log Σ exp(−cost) and the mass left out."""
    left_out = partition = group * 0
    floor = left_out + math.inf
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        floor = where(inside, np.minimum(floor, costs[j]), floor)
        left_out += where(inside, 0, p[j])
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        q[j] = where(inside, exp_of_minus(costs[j] - floor), 0)
        partition += q[j]
    scale = left_out / partition
    for j in range(count):
        inside = group == groups[j] if within else group != groups[j]
        q[j] = where(inside, 0 - q[j] * scale, p[j])
    return log(partition) - floor, left_out


@borrowing
def _row_loss(
    costs: Vectors, partition: Vector, groups: Array, count: int, ranks: Vector, row: _Row, weights: Array
) -> Vector:
    """Fill `row` from its probabilities, and sum its cross-entropies. `weights`, by group, may be empty."""
    p, right, rest, gradient, inverse, odds = row
    target = likeliest = zero = ranks * 0
    for j in range(count):
        target = where(ranks >= groups[j], np.maximum(target, groups[j]), target)
        likeliest = where(ranks == j, groups[j], likeliest)
        odds[j] = zero
    dominant, log_partition = where(likeliest == target, -1, likeliest), log(partition)
    log_sum, left_out = _condition(costs, p, groups, count, target, np.bool_(True), right)
    hit = negative_log(log_sum - log_partition, left_out)
    log_sum, left_out = _condition(costs, p, groups, count, dominant, np.bool_(False), rest)
    miss = negative_log(log_sum - log_partition, left_out)
    for j in range(count):
        odds[groups[j]] += p[j]
    complement, any_wrong, all_odds, others = zero + 1, zero, zero, zero
    of_target = of_likeliest = zero + 1
    for g in range(count):
        special = (target == g) | (likeliest == g)
        mass = where(special, 0, odds[g])
        inverse[g] = where(special, 0, 1 / (1 - mass))
        if len(weights):  # then the complements cannot share one logarithm
            of_target, of_likeliest = (
                where(target == g, weights[g], of_target),
                where(likeliest == g, weights[g], of_likeliest),
            )
            others += weights[g] * negative_log(log(1 - mass), mass)
            inverse[g] *= weights[g]
        else:
            any_wrong += mass * complement
            complement *= 1 - mass
        odds[g] = mass * inverse[g]
        all_odds += odds[g]
    for j in range(count):
        gradient[j] = of_target * right[j] + of_likeliest * rest[j] + p[j] * (inverse[groups[j]] - all_odds)
    return of_target * hit + of_likeliest * miss + others + negative_log(log(complement), any_wrong)


@borrowing
def _hessian_by_gap(
    row: _Row, groups: Array, count: int, t: int, weight: Vector, by_group: Vectors, product: Vectors
) -> None:
    """The row's Hessian times the change of its logits with gap t, which is a step of height `weight`."""
    p, right, rest, gradient, inverse, odds = row
    below = above = along_right = along_rest = along_p = zero = weight * 0
    for j in range(count):
        by_group[j] = zero
        if j > t:
            above += p[j]
        else:
            below += p[j]
    for j in range(count):
        product[j] = change = weight * (0 - below if j > t else above)  # centred under p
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


@Kernel
def softmax_loss(worker: int, workers: int, lists: Arrays, options: tuple, outputs: Arrays) -> None:
    scores, weights, (losses, gradients, halves) = lists[0], lists[-1], outputs
    _, factor, growth, steepness = options  # the gradient costs next to nothing, so it is always found
    n, m, zero = scores.shape[1], halves.shape[1], constant(scores, 0)
    row = _Row(zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero), zeros(n, zero))
    costs, by_group, product = zeros(n, zero), zeros(n, zero), zeros(n, zero)
    by_gap, by_gaps = zeros(n, zero), zeros((m, m), zero)
    found, lower, items, groups = zeros(n, 0), zeros(n, 0), zeros(n, 0), zeros(n, np.uintp(0))
    values, gaps, by_label = zeros(n, 0.0), zeros(n, scores[0, 0]), zeros(lists[4].shape[1], 0.0)
    for i in tasks_of(worker, workers, len(scores)):
        count = find_groups(lists, i, found, lower, values, gradients)
        if len(by_label):
            weigh_groups(lists[4][i], found, lower, count, by_label)
        for j in range(count):
            values[j] = scores[i, found[j]]
        sort_list(values, count, steepness, items, gaps)
        for j in range(count):
            items[j], groups[j] = found[items[j]], lower[items[j]]
        loss, scale, curved_gaps = zero, factor / max(count * count, 1), range(count - 1 if m else 0)
        for first in range(0, count, WIDTH):
            ranks, new = ranks_from(first, count, zero)
            partition = softmax(gaps, 0, count, ranks, growth, costs, row.p)
            loss += where(new, _row_loss(costs, partition, groups, count, ranks, row, by_label), 0)
            add_by_gap(row.gradient, 0, count, ranks, new, growth, by_gap)
            for t in curved_gaps:
                above, below = gap_weights(ranks, t, growth)
                _hessian_by_gap(row, groups, count, t, above - below, by_group, product)
                add_by_gap(product, 0, count, ranks, new, growth, by_gaps[t])
        losses[i] = math.nan if count < 0 else total(loss) * scale
        flush_to_items(by_gap, count, items, scale * steepness, gradients[i])
        for t in curved_gaps:
            by_item = zeros(n, 0.0)
            flush_to_items(by_gaps[t], count, items, 0.5 * weights[i] * scale * steepness**2, by_item)
            for j in range(n):
                halves[worker, items[t], j] -= by_item[j]
                halves[worker, items[t + 1], j] += by_item[j]

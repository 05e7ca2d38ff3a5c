"""What the kernels of the metric losses share, and the one that takes any method's expectations."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, borrowing, count_workers, tasks_of
from newton_losses._core.simd import Array, Arrays

from .._losses._misplacement import MISPLACEMENT_WEIGHT
from .._padding import Lists
from .._request import Request
from .lists import as_float64, optional_array
from .metric_formulas import DIRECT, FORMULAS, INDEX_ROWS, ITEM_ROWS, SCORES, SLOPES, linearise
from .misplacement import misplace
from .order import argsort
from .spread import factor_of
from .workspace import read_row, workspace

# The formula, whether to standardise the scores, whether to add the misplacement, and the results' scale.
Options = tuple[int, bool, bool, float]


class Prepared(NamedTuple):
    length: int  # 0 if the loss is 0, and −1 if only the definition can answer
    least: int  # for `misplace`, as is `rate`. All items count as least if that term is not wanted
    factor: float  # by which the scores have been multiplied
    constant: float  # the loss at expectations of 0
    rate: float


@borrowing
def prepare(inputs: Arrays, i: int, options: Options, rows: Array, indices: Array) -> Prepared:
    """All of list i that needs no order of the scores."""
    (x, mask), n, scores = inputs[:2], inputs[0].shape[1], rows[SCORES]
    count, real, overflows = read_row(x, mask, i, n, scores), 0 if len(mask) else n, 0
    factor = factor_of(scores, n) if options[1] else 1.0
    for j in range(n if len(mask) else 0):
        real += mask[i, j]
    for j in range(n):
        overflows += (abs(scores[j]) * factor > np.finfo(x.dtype).max) & (scores[j] > -math.inf)
        scores[j], rows[DIRECT, j] = scores[j] * factor, 0
    if count != real or overflows:
        return Prepared(-1, 0, factor, 0.0, 0.0)
    constant, size, least = linearise(inputs, i, count, options[0], rows, indices)
    count = count if size else -1 if math.isnan(constant) else 0
    return Prepared(count, least if options[2] else count, factor, constant, MISPLACEMENT_WEIGHT / size)


@borrowing
def finish(rows: Array, i: int, loss: float, factor: float, scale: float, outputs: Arrays) -> None:
    losses, gradients, slopes, _ = outputs
    losses[i] = loss * scale
    for j in range(gradients.shape[1]):
        gradients[i, j] = rows[DIRECT, j] * (factor * scale)
    for j in range(slopes.shape[1]):
        slopes[i, j] = rows[SLOPES, j] * scale


@Kernel
def _of_values(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (orders, values), n = inputs[6:], inputs[0].shape[1]
    rows, indices = workspace(ITEM_ROWS, n, 0.0), workspace(INDEX_ROWS, n, 0)
    for i in tasks_of(worker, workers, len(values)):
        count, least, _, loss, rate = prepare(inputs[:6], i, options, rows, indices)
        if count < 0:
            outputs[3][0] = True
            return
        if count:
            loss += misplace(rows, indices, orders[i], count, least, rate)
            for j in range(n):
                loss += rows[SLOPES, j] * values[i, j]
            finish(rows, i, loss, 1.0, options[3], outputs)


def launch(
    kernel: Kernel,
    own: Array | float,
    sorts: bool,
    formula: str,
    lists: Lists,
    table: Tensor,
    misplaces: bool,
    request: Request,
) -> tuple[Tensor, ...] | None:
    """The losses, gradients and slopes, unless the kernel declines.

    Its inputs are the scores, mask, labels, flags, items' weights and ranks' weights; the scores' order if it
    `sorts`; and its `own`. Those that are absent are empty.
    """
    scores, mask = as_array(lists[0]), optional_array(lists[2], np.bool_)
    (batch, n), dtype, declined = scores.shape, scores.dtype, np.zeros(1, np.bool_)
    orders = np.empty((batch, 0), np.uint64)
    if sorts:
        orders = argsort(np.where(mask, scores, math.inf) if len(mask) else scores)
    labels: Arrays
    if lists[1].dtype == torch.bool:  # a copy would be eight times their size
        labels = np.empty((0, 0)), as_array(lists[1])
    else:
        labels = as_float64(lists[1]), np.empty((0, 0), np.bool_)
    inputs = scores, mask, *labels, optional_array(request.weights, dtype), table.numpy(), orders, own
    needs_slopes = kernel is _of_values or request.order == 2
    results = np.zeros(batch, dtype), np.zeros((batch, n), dtype), np.zeros((batch, n * needs_slopes), dtype)
    options = FORMULAS[formula], request.standardise, misplaces, request.scale
    kernel(count_workers(batch, batch * (n / 100 + 0.2)), inputs, options, (*results, declined))
    return None if declined[0] else tuple(map(torch.from_numpy, results))


def linear_metric(
    values: Tensor, formula: str, lists: Lists, table: Tensor, misplaces: bool, request: Request
) -> tuple[Tensor, ...] | None:
    """For any method's expectations. The gradients, by the scaled scores, lack what passes through those."""
    return launch(_of_values, as_array(values), misplaces, formula, lists, table, misplaces, request)

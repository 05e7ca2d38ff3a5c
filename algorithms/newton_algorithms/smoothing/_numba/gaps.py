"""`Gaps` for dense solutions in one pass, where torch takes a dozen."""

import math

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.launcher import Kernel, as_array, count_workers, tasks_of
from newton_losses._core.simd import Arrays

# The sign of g, the sign of the costs that the solver read as zero or else 0, and whether those are added.
Options = tuple[int, int, bool]


def gaps(
    costs: Tensor, truth: Tensor, solutions: Tensor, dims: int, options: Options
) -> tuple[Tensor, Tensor, Tensor, float] | None:
    """g, its sum over the samples, the losses, and the least of those. None unless they are all finite."""
    z, labels = as_array(costs), as_array(truth)
    batch = z.shape[1 : z.ndim - dims]
    dense, sums, losses = np.empty_like(z), np.empty_like(labels), np.empty(batch, z.dtype)
    workers = count_workers(losses.size, 0.0003 * z.size)
    least, inputs = np.empty(workers), (z.ravel(), labels.ravel(), as_array(solutions).ravel())
    _subtract(workers, inputs, options, (dense.ravel(), sums.ravel(), losses.ravel(), least))
    if (lowest := min(least.tolist())) == -math.inf:
        return None
    return torch.from_numpy(dense), torch.from_numpy(sums), torch.from_numpy(losses), lowest


@Kernel
def _subtract(worker: int, workers: int, inputs: Arrays, options: Options, outputs: Arrays) -> None:
    (costs, truth, solutions), (dense, sums, losses, least) = inputs, outputs
    samples, size, completes = len(costs) // len(truth), len(truth) // len(losses), options[2]
    sign, clamped = costs.dtype.type(options[0]), costs.dtype.type(options[1])
    zero, one = costs.dtype.type(0), costs.dtype.type(1)
    terms, lowest = np.empty(size), np.inf  # a sum for each entry, since a single one would not vectorise
    for problem in tasks_of(worker, workers, len(losses)):
        label, total = truth[problem * size :], sums[problem * size :]
        for k in range(size):
            total[k], terms[k] = 0, 0
        for sample in range(samples):
            first = sample * len(truth) + problem * size
            z, solution, g = costs[first:], solutions[first:], dense[first:]
            for k in range(size):
                cost, true, found = z[k], label[k], solution[k]
                bound = max(true, one) if completes else min(true, zero)
                g[k] = gap = sign * (true - (bound if clamped * cost > 0 else found))
                total[k] += gap
                terms[k] += cost * gap
        loss = 0.0
        for k in range(size):
            loss += terms[k]
        losses[problem] = loss / samples
        lowest = min(lowest, losses[problem]) if np.isfinite(losses[problem]) else -np.inf
    least[worker] = lowest

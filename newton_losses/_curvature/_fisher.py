"""The empirical Fisher of the batch: C = (1/N) Σ gᵢgᵢᵀ."""

import torch
from torch import Tensor

from .._damping import spike_bound
from .._scalars import Scalar, maximum, minimum
from ..linalg._solve import solve_gram
from ._problem import Problem, Solution

# Past this batch size the spike bound grows with the batch, or ordinary rows would add up to a spike.
_LARGE_BATCH = 100
# A batch below this share of the bound passes unchanged.
_CALM = 0.1


def fisher(problem: Problem) -> Solution:
    own, count, rows = problem.gradients, sum(problem.counts), _with_other_processes(problem)
    ridge: Scalar
    if problem.damping is None:
        bound = spike_bound(problem.state) * max(1.0, count / _LARGE_BATCH)
        # λ grows without limit as the batch falls below the bound, so that rare events keep their weight.
        alarm = minimum(1.0, (problem.total / bound - _CALM) / (1 - _CALM))
        factor = ridge = bound / maximum(alarm, 1e-12)
        calm = (alarm <= 0) is True
    else:
        ridge, factor, calm = problem.damping * count, float(count), False
    directions = own if calm else solve_gram(rows, ridge, problem.total)[: len(own)].mul_(factor)

    def eigenvalues() -> Tensor:
        values = torch.linalg.svdvals(rows).square() / count
        return values if len(values) == rows.shape[1] else torch.cat([values, values.new_zeros(1)])

    return Solution(directions, ridge / count, eigenvalues, problem.state)


def _with_other_processes(problem: Problem) -> Tensor:
    """This process's rows, then at most m rows from each other process with the same Σ gᵢgᵢᵀ as its own."""
    own, group = problem.gradients, problem.group
    if not group.shared:
        return own
    size = own.shape[1]
    summary = own if len(own) <= size else torch.linalg.qr(own, mode="r").R
    others = group.gather(summary, [min(count, size) for count in problem.counts])
    del others[group.rank]
    return torch.cat([own, *others])

"""The empirical Fisher of the batch: C = (1/N) Σ gᵢgᵢᵀ."""

import torch
from torch import Tensor

from .._damping import spike_bound
from .._scalars import TINY, maximum, minimum
from ..linalg._solve import solve_gram
from ._problem import Problem, Solution

# Past this batch size the spike bound grows with the batch, or ordinary rows would add up to a spike.
_LARGE_BATCH = 100


def fisher(problem: Problem) -> Solution:
    count, rows = sum(problem.counts), _with_other_processes(problem)
    if problem.damping is None:
        bound = spike_bound(problem.state) * max(1.0, count / _LARGE_BATCH)
        # A batch well inside the bound is damped further still, so that rare events keep their weight.
        ridge = bound * maximum(1.0, minimum(bound / (problem.total + TINY), 1e6))
        factor = ridge
    else:
        ridge, factor = problem.damping * count, float(count)
    directions = solve_gram(rows, ridge, problem.total)[: len(problem.gradients)].mul_(factor)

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

"""The empirical Fisher of the batch: C = (1/N) Σ gᵢgᵢᵀ."""

import torch
from torch import Tensor

from .._guard import Guard
from .._scalars import Condition
from ..linalg._solve import solve_gram
from ._problem import Problem, Solution


def fisher(problem: Problem, damping: float, indefinite: str) -> Solution:
    # With the rows A = G/N, which a mean loss supplies as they are, the directions are A (AᵀA + λ/N)⁻¹.
    count = sum(problem.counts)
    rows = _with_other_processes(problem.gradients(count), problem)
    directions = solve_gram(rows, damping / count, problem.total / count**2)
    own = directions[: len(problem.rows)] if problem.group.shared else directions
    return Solution(own, damping, lambda: _eigenvalues(rows * count, count))


class GuardOnly:
    """Automatic Fisher. The Fisher's use is to shrink spikes, and the guard has done that."""

    wants_hessians = False

    def step(self, problem: Problem, guard: Guard, learn: Condition) -> tuple[Solution, "GuardOnly"]:
        rows, unit = problem.rows, problem.unit
        return Solution(rows, 0.0, lambda: _eigenvalues(rows.double() * unit, max(len(rows), 1))), self

    def pack(self) -> Tensor:
        return torch.empty(0, dtype=torch.float64, device="cpu")

    def unpack(self, packed: Tensor) -> "GuardOnly":
        return self

    def from_format_1(self, steps: float, mean_square: float) -> "GuardOnly":
        return self


def _eigenvalues(rows: Tensor, count: int) -> Tensor:
    values = torch.linalg.svdvals(rows).square() / count
    return values if len(values) == rows.shape[1] else torch.cat([values, values.new_zeros(1)])


def _with_other_processes(own: Tensor, problem: Problem) -> Tensor:
    """This process's rows, then at most m rows from each other process with the same Σ gᵢgᵢᵀ as its own."""
    group = problem.group
    if not group.shared:
        return own
    size = own.shape[1]
    summary = own if len(own) <= size else torch.linalg.qr(own, mode="r").R
    others = group.gather(summary, [min(count, size) for count in problem.counts])
    del others[group.rank]
    return torch.cat([own, *others])

"""Each sample's own rank-one Fisher: Cᵢ = gᵢgᵢᵀ, so dᵢ = gᵢ / (‖gᵢ‖² + λ)."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._guard import Guard
from .._scalars import TINY, Condition, Scalar, as_tensor, beside, minimum, read, where
from ._problem import Problem, Solution

# Counted in samples and not in steps, so that micro-batches of any size give the same λ.
_WARM_UP_SAMPLES = 1024.0
_MEMORY_SAMPLES = 100_000.0


def sample_fisher(problem: Problem, damping: float, indefinite: str) -> Solution:
    gradients = problem.gradients()
    squares = torch.linalg.vector_norm(gradients, dim=1).square()
    return Solution(gradients.div_((squares + (damping + TINY)).unsqueeze(1)), damping, lambda: squares)


class RunningSampleFisher(NamedTuple):
    """dᵢ = λgᵢ / (‖gᵢ‖² + λ), where λ is the mean of ‖gᵢ‖² over earlier samples."""

    samples: Scalar = 0.0
    mean_square: Scalar = 0.0

    @property
    def wants_hessians(self) -> bool:
        return False

    def step(
        self, problem: Problem, guard: Guard, learn: Condition
    ) -> tuple[Solution, "RunningSampleFisher"]:
        rows, count = problem.rows, sum(problem.counts)
        samples, damping = (beside(x, problem.total) for x in self)
        squares = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).mul_(problem.unit).square_()
        weights = (damping / (squares + (damping + TINY))).to(torch.promote_types(rows.dtype, torch.float32))
        directions = where(samples >= _WARM_UP_SAMPLES, rows * weights.unsqueeze(1), rows)
        solution = Solution(directions, damping, lambda: squares)
        if learn is False:
            return solution, self
        level = read(problem.group.sum(squares.sum())) / count
        mean = damping + (level - damping) * minimum(1.0, count / minimum(samples + count, _MEMORY_SAMPLES))
        # A spike that came before the guard could judge it is forgotten when it leaves the guard's window.
        largest = guard.largest_size(rows.device)
        mean = minimum(mean, largest * largest)
        return solution, RunningSampleFisher(
            where(learn, samples + count, samples), where(learn, mean, damping)
        )

    def pack(self) -> Tensor:
        return torch.stack([as_tensor(x, "cpu") for x in self])

    def unpack(self, packed: Tensor) -> "RunningSampleFisher":
        samples, mean_square = packed.tolist()
        return RunningSampleFisher(samples, mean_square)

    def from_format_1(self, steps: float, mean_square: float) -> "RunningSampleFisher":
        return RunningSampleFisher(_WARM_UP_SAMPLES + steps if steps else 0.0, mean_square)

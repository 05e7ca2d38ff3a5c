"""Each sample's own rank-one Fisher: Cᵢ = gᵢgᵢᵀ, so dᵢ = gᵢ / (‖gᵢ‖² + λ)."""

from .._scalars import TINY
from ._problem import Problem, Solution


def sample_fisher(problem: Problem) -> Solution:
    squares = problem.squares
    damping = problem.state.mean_square if problem.damping is None else problem.damping
    directions = problem.gradients / (squares + (damping + TINY)).unsqueeze(1)
    if problem.damping is None:
        directions *= damping
    return Solution(directions, damping, lambda: squares, problem.state)

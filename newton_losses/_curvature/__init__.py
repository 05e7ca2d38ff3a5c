"""The curvatures. Each has the paper's formula for a numeric λ, and a rule for automatic damping."""

from collections.abc import Callable
from typing import NamedTuple

from ._fisher import GuardOnly, fisher
from ._hessian import hessian
from ._problem import Problem, Rule, Solution
from ._running_hessian import RunningHessian
from ._sample_fisher import RunningSampleFisher, sample_fisher

__all__ = ["CURVATURES", "Problem", "Rule", "Solution"]


class Curvature(NamedTuple):
    """`published` takes λ and `indefinite`, and returns float64 directions in the units of gᵢ."""

    published: Callable[[Problem, float, str], Solution]
    automatic: Callable[[], Rule]
    needs_hessian: bool = False


# Stored states name a curvature by its position here, so add to the end.
CURVATURES = {
    "fisher": Curvature(fisher, GuardOnly),
    "hessian": Curvature(hessian, RunningHessian, needs_hessian=True),
    "sample_fisher": Curvature(sample_fisher, RunningSampleFisher),
}

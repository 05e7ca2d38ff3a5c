"""The curvatures. Each is one function from a `Problem` to a `Solution`."""

from collections.abc import Callable
from typing import NamedTuple

from ._fisher import fisher
from ._hessian import hessian
from ._problem import Problem, Solution
from ._sample_fisher import sample_fisher


class Curvature(NamedTuple):
    solve: Callable[[Problem], Solution]
    needs_hessian: bool = False


CURVATURES = {
    "fisher": Curvature(fisher),
    "hessian": Curvature(hessian, needs_hessian=True),
    "sample_fisher": Curvature(sample_fisher),
}

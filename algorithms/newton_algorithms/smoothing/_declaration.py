"""How a solver tells an estimator what it takes, before any noise is drawn."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from newton_losses._core.arguments import check_count

Solver = Callable[..., Any]


class Instance(NamedTuple):
    """The solver's arguments after the costs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Declaration(NamedTuple):
    """What a solver says of one call.

    Attributes:
        dims: How many trailing axes of the costs make one problem.
        batch: The problems' shape. Where several share their costs, it is larger than the costs' batch axes.
        nonnegative: Whether it refuses negative costs.
        minimises: Whether it is known to minimise.
        solve: From (samples, *costs.shape) to the results (samples, *batch, ...), in one call. The second
            argument allows it to return a sparse tensor.
    """

    dims: int
    batch: tuple[int, ...]
    nonnegative: bool
    minimises: bool
    solve: Callable[[Tensor, bool], Tensor]


class DeclaredSolver(Protocol):
    """`declare` takes the solver's arguments. `declare_dims` takes the keywords that are bound beforehand."""

    declare: Callable[..., Declaration]
    declare_dims: Callable[..., int]


def _unwrap(solver: Solver) -> tuple[Any, dict[str, Any]]:
    if isinstance(solver, partial) and not solver.args:
        return solver.func, solver.keywords
    return solver, {}


def declaration_of(
    solver: Solver, costs: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Declaration | None:
    inner, keywords = _unwrap(solver)
    if not hasattr(inner, "declare_dims"):
        return None
    return inner.declare(costs, *args, **(keywords | kwargs if kwargs else keywords))


def declared_dims(solver: Solver) -> int | None:
    """The axes of a problem, for a solver that is called with costs alone."""
    inner, keywords = _unwrap(solver)
    return inner.declare_dims(**keywords) if hasattr(inner, "declare_dims") else None


def check_solver(solver: Solver, dims: int | None = None) -> None:
    if not callable(solver):
        raise TypeError(f"the solver must be a function; got {type(solver).__name__}")
    if dims is not None:
        check_count("dims", dims, 0)


def check_wrapper_dims(output_dims: int | None, dims: int) -> None:
    """`NewtonLoss` reads `output_dims` before it sees a graph."""
    if output_dims not in (None, dims):
        raise ValueError(
            f"NewtonLoss took a problem to have {output_dims} axes, but these have {dims}; give the loss "
            f"dims={dims}"
        )

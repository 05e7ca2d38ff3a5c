"""Turns a batch's gradients into Newton directions, for both the wrapper and the layer."""

import copy
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._call import Call, Gradients
from ._capture import refuse_capture
from ._core.arguments import check_choice, check_positive, is_number
from ._core.precision import to_float64
from ._curvature import CURVATURES, Problem, Solution
from ._group import Group
from ._guard import Guard, screen_on_device
from ._scalars import Condition, Scalar, as_tensor, is_finite, read, where
from ._state import State
from ._step_info import StepInfo

_ALONE = Group()
_COLUMNS_AT_ONCE = 4096
# Outside this range, the squares of a float32 gradient may have underflowed or overflowed.
_SAFE_NORMS = (1e-12, 1e18)
_MANY = 2**14
_handles = itertools.count()

# A compiled graph can hold a number but not an object, so it finds its stepper here.
STEPPERS: "weakref.WeakValueDictionary[int, Stepper]" = weakref.WeakValueDictionary()


class Stepper:
    """The options and running state of one wrapper or layer."""

    def __init__(
        self,
        curvature: str,
        damping: float | str,
        *,
        indefinite: str = "abs",
        grad_scale: float | Callable[[], float] = 1.0,
        process_group: Any = None,
    ) -> None:
        check_choice("curvature", curvature, CURVATURES)
        check_choice("indefinite", indefinite, ("abs", "keep"))
        if damping != "auto" and not (is_number(damping) and 0 <= float(damping) < math.inf):
            raise ValueError(
                f"damping must be 'auto' or a finite number that is not negative; got {damping!r}"
            )
        if not callable(grad_scale):
            check_positive("grad_scale, unless it is a callable,", grad_scale)
        self.curvature, self.indefinite, self.grad_scale = curvature, indefinite, grad_scale
        self.damping = None if damping == "auto" else float(damping)
        self.group = Group(process_group)
        self.state = State(Guard(), CURVATURES[curvature].automatic())
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "last_step": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.last_step: StepInfo | None = None
        self.handle = next(_handles)
        STEPPERS[self.handle] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stepper":
        return copy.copy(self)  # the state is immutable; the group and the scaler must stay shared

    def directions(self, call: Call, gradients: Gradients) -> Tensor:
        """The rows dᵢ in float64, from this process's batch alone, changing nothing."""
        if gradients.rows.is_cuda:
            self._refuse_capture(_ALONE)
        solution, _ = self._solve(call, gradients, self.state, _ALONE, [call.rows[0]], learn=False)
        return (gradients.rows if solution is None else solution.directions).double() * gradients.unit

    def step(self, call: Call, gradients: Gradients, weight: Scalar | None, dtype: torch.dtype) -> Tensor:
        """What to send to `y` in place of its ordinary gradient, `weight · rows`. Advances the state.

        Without a weight the rows are that gradient, and may be handed back with no copy.
        """
        if gradients.rows.is_cuda:
            self._refuse_capture(self.group)
        self.last_step, rows, learn = None, gradients.rows, call.training and call.start is None
        if call.start is None:
            call.start = self.state
        counts = self.group.counts(rows)
        solution, state = self._solve(call, gradients, call.start, self.group, counts, learn=learn)
        if learn:
            self.state = state
        if self.group.shared and call.reduction == "mean":
            # DistributedDataParallel averages over processes; this makes it an average over samples.
            weight = (1.0 if weight is None else weight) * (len(counts) * len(rows) / max(sum(counts), 1))
        if solution is not None:
            self.last_step = StepInfo(rows, *solution)
        directions = rows if solution is None else solution.directions
        if weight is not None:
            return _scaled(directions, weight, dtype)
        return directions if directions.dtype == dtype else directions.to(dtype)

    def _refuse_capture(self, group: Group) -> None:
        waits = CURVATURES[self.curvature].needs_hessian or group.shared or self.damping == 0
        refuse_capture(automatic=self.damping is None, reads_scale=callable(self.grad_scale), waits=waits)

    def _solve(
        self, call: Call, gradients: Gradients, state: State, group: Group, counts: list[int], *, learn: bool
    ) -> tuple[Solution | None, State]:
        """No solution leaves the gradient as it is."""
        (rows, unit, hessians, outputs), count = gradients, sum(counts)
        if not count or not call.rows[1]:
            return None, state

        def pose(rows: Tensor, total: Scalar, loss: Scalar) -> Problem:
            return Problem(rows, unit, call.output_shape, total, loss, counts, group, hessians, outputs)

        summed_loss, screened = _summed_loss(call), None
        if self.damping is None and not group.shared:
            screened = screen_on_device(state.guard, rows, unit, summed_loss)
        if screened is None:
            total, loss = _totals(rows, unit, summed_loss, group)
            # All processes see the same total, so all skip an overflowed or NaN batch together.
            if is_finite(total) is False:
                return None, state
            if self.damping is not None:
                return self._published(pose(rows, total, loss / count), self.damping, call.mask), state
            screened = state.guard.screen(rows, unit, total, loss / count, count, blind=call.loss is None)
        solution, rule = state.rule.step(pose(*screened[:3]), state.guard, learn and screened.usable)
        if solution.directions is not screened.rows:
            solution = _unless_overflowed(solution, rows, screened.finite)
        return solution, State(screened.guard, rule)

    def _published(self, problem: Problem, damping: float, mask: Tensor | None) -> Solution:
        rows, finite = problem.rows, is_finite(problem.total)
        if finite is not True:  # a device decides without us, so keep its solve harmless either way
            problem = problem._replace(rows=where(finite, rows, 0.0), total=where(finite, problem.total, 0.0))
        solution = CURVATURES[self.curvature].published(problem, damping, self.indefinite)
        if (problem.unit == 1) is not True:
            solution.directions.div_(problem.unit)
        if mask is not None:
            solution.directions.masked_fill_(_padding(rows, mask.reshape(rows.shape).to(rows.device)), 0)
        return _unless_overflowed(solution, rows, finite)


def _unless_overflowed(solution: Solution, rows: Tensor, finite: Condition) -> Solution:
    return (
        solution if finite is True else solution._replace(directions=where(finite, solution.directions, rows))
    )


def _totals(rows: Tensor, unit: Scalar, summed_loss: Scalar | None, group: Group) -> tuple[Scalar, Scalar]:
    """Σ ‖gᵢ‖² and Σ ℓᵢ over all processes. A loss that cannot be seen counts as a constant."""
    norm = _norm(rows) * unit
    own = norm * norm, 0.0 if summed_loss is None else summed_loss
    if not group.shared:
        return own
    total, loss = group.sum(torch.stack([as_tensor(x, rows.device) for x in own]))
    return read(total), read(loss)


def _norm(rows: Tensor) -> Scalar:
    if rows.is_cpu and _SAFE_NORMS[0] < (norm := _quick_norm(rows)) < _SAFE_NORMS[1]:
        return norm
    return read(torch.linalg.vector_norm(rows, dtype=torch.float64))


def _quick_norm(rows: Tensor) -> float:
    """Without a float64 copy of many numbers, and so at the risk of overflow."""
    is_half = rows.itemsize < 4
    if rows.numel() >= _MANY and is_half:  # each row's norm is as exact as its entries
        rows = torch.linalg.vector_norm(rows, dim=1)
    elif rows.numel() >= _MANY and rows.is_contiguous():  # a norm would run on one thread
        flat = rows.view(-1)
        return flat.dot(flat).item() ** 0.5
    return torch.linalg.vector_norm(rows.double() if is_half else rows).item()


def _summed_loss(call: Call) -> Scalar | None:
    """The sum of this process's samples' losses, if there are any to be seen."""
    if call.loss is None or not call.rows[0]:
        return None
    return read(to_float64(call.loss).sum() if call.loss.ndim else call.loss) * call.divisor


def _padding(rows: Tensor, mask: Tensor) -> Tensor:
    """In each row, the side of the mask on which the loss gave no gradient at all, if there is one."""
    moved = rows != 0
    return ~torch.where(mask, (moved & mask).any(1, keepdim=True), (moved & ~mask).any(1, keepdim=True))


def _scaled(rows: Tensor, factor: Scalar, dtype: torch.dtype) -> Tensor:
    """factor · rows in `dtype`, without a second float64 copy of long rows."""
    if rows.dtype == dtype and not isinstance(factor, Tensor):
        return rows * factor
    if rows.shape[1] <= _COLUMNS_AT_ONCE or not rows.is_cpu:
        return (rows * factor).to(dtype)
    result = rows.new_empty(rows.shape, dtype=dtype)
    for part, target in zip(rows.split(_COLUMNS_AT_ONCE, 1), result.split(_COLUMNS_AT_ONCE, 1), strict=True):
        target.copy_(part * factor)
    return result

"""Turns a batch's gradients into Newton directions, for both the wrapper and the layer."""

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ._curvature import CURVATURES, Problem
from ._damping import advance, warm_up
from ._group import Group
from ._protocol import HessianSum
from ._scalars import Scalar, is_finite, read, where
from ._state import State
from ._step_info import StepInfo

_ALONE = Group()
_COLUMNS_AT_ONCE = 4096
_handles = itertools.count()

# A compiled graph can hold a number but not an object, so it finds its stepper here.
STEPPERS: "weakref.WeakValueDictionary[int, Stepper]" = weakref.WeakValueDictionary()


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _scaled(rows: Tensor, factor: Scalar, dtype: torch.dtype) -> Tensor:
    """factor · rows in `dtype`, without a second float64 copy of long rows."""
    if rows.shape[1] <= _COLUMNS_AT_ONCE or not rows.is_cpu:
        return (rows * factor).to(dtype)
    result = rows.new_empty(rows.shape, dtype=dtype)
    for part, target in zip(rows.split(_COLUMNS_AT_ONCE, 1), result.split(_COLUMNS_AT_ONCE, 1), strict=True):
        target.copy_(part * factor)
    return result


@dataclass(slots=True)
class Call:
    """One forward pass, with its reduced `loss` where that is known.

    `start` is the state that its first backward pass met, which later ones reuse.
    """

    shape: tuple[int, int]
    mask: Tensor | None
    training: bool
    loss: Tensor | None = None
    start: State | None = None


class Stepper:
    """The options and running state of one wrapper or layer."""

    def __init__(
        self,
        curvature: str,
        damping: float | str,
        *,
        reduction: str,
        indefinite: str = "abs",
        grad_scale: float | Callable[[], float] = 1.0,
        process_group: Any = None,
    ) -> None:
        check_choice("curvature", curvature, CURVATURES)
        check_choice("indefinite", indefinite, ("abs", "keep"))
        if damping != "auto" and not (is_finite_number(damping) and float(damping) >= 0):
            raise ValueError(
                f"damping must be 'auto' or a finite number that is not negative; got {damping!r}"
            )
        if not callable(grad_scale) and not (is_finite_number(grad_scale) and grad_scale > 0):
            raise ValueError(f"grad_scale must be a positive number or a callable; got {grad_scale!r}")
        self.curvature, self.indefinite = curvature, indefinite
        self.damping = None if damping == "auto" else float(damping)
        self.reduction, self.grad_scale = reduction, grad_scale
        self.group = Group(process_group)
        self.state = State()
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

    def directions(
        self, call: Call, gradients: Tensor, hessian: HessianSum | None, dtype: torch.dtype
    ) -> Tensor:
        """The rows dᵢ from this process's batch alone, changing nothing."""
        return self._solve(call, self.state, _ALONE, gradients, hessian, dtype)[0]

    def step(
        self, call: Call, gradients: Tensor, hessian: HessianSum | None, upstream: Scalar, dtype: torch.dtype
    ) -> Tensor:
        """The gradient to send to `y`, as (N, m) of `dtype`, from the float64 rows gᵢ. Advances the state."""
        self.last_step = None
        first = call.start is None
        if call.start is None:
            call.start = self.state
        directions, count, state, info = self._solve(call, call.start, self.group, gradients, hessian, dtype)
        if first and call.training:
            self.state = state
        # DistributedDataParallel averages over processes; this makes it an average over samples.
        share = self.group.size / max(count, 1) if self.reduction == "mean" else 1.0
        result = _scaled(directions, upstream * share, dtype)
        self.last_step = info
        return result

    def _solve(
        self,
        call: Call,
        start: State,
        group: Group,
        gradients: Tensor,
        hessian: HessianSum | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, int, State, StepInfo | None]:
        mask = None if call.mask is None else call.mask.reshape(call.shape)
        if mask is not None:
            gradients = torch.where(mask, gradients, 0)
        counts = group.counts(gradients)
        if not sum(counts) or not call.shape[1]:
            return gradients, 0, start, None
        squares = torch.linalg.vector_norm(gradients, dim=1).square()
        all_squares = torch.cat(group.gather(squares, counts)) if group.shared else squares
        total = read(all_squares.sum())

        # All processes see the same norms, so all skip an overflowed or NaN batch together.
        finite = is_finite(total)
        if finite is False:
            return gradients, sum(counts), start, None
        rows = gradients
        if finite is not True:  # a device decides without us, so keep its solve harmless either way
            rows, squares, all_squares, total = (
                where(finite, x, 0.0) for x in (rows, squares, all_squares, total)
            )

        state = start = start.to(rows.device)
        if self.damping is None:
            state = warm_up(state, all_squares)
        solution = CURVATURES[self.curvature].solve(
            Problem(rows, squares, total, counts, group, self.damping, self.indefinite, state, hessian, dtype)
        )
        if self.damping is None:
            state = advance(
                solution.state, all_squares, total, self._mean_loss(call, group, sum(counts))
            ).unless(total == 0, start)
        directions = solution.directions if mask is None else solution.directions * mask
        directions = where(finite, directions, gradients)
        info = StepInfo(gradients, directions, solution.damping, solution.eigenvalues)
        return directions, sum(counts), state, info

    def _mean_loss(self, call: Call, group: Group, count: int) -> Scalar:
        if call.loss is None:
            return math.nan
        own = call.loss if call.loss.ndim == 0 else call.loss.sum(dtype=torch.float64)
        weight = call.shape[0] if self.reduction == "mean" else 1
        if not group.shared:
            return read(own if own.is_cpu else own.double()) * weight / count
        # The mean of an empty batch is NaN.
        total = own.double() * weight if weight else own.new_zeros((), dtype=torch.float64)
        return read(group.sum(total)) / count

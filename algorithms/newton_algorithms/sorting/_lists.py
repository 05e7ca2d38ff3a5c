"""Applies a method to users' lists, by the quickest route that is right for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._dispatch import fused, is_fusable
from ._launch import as_array
from ._launch_operators import Packed, operate, pack
from ._memory import check_memory
from ._methods import Method, Temperature, stretch
from ._projection import Projection
from ._slots import Slots
from ._softmax import Softmax
from ._weights import Weigh, own_rank, tabulate, tabulate_full

# By default, projection blends scores that lie within about this distance, at any length of list.
_PROJECTION_REACH = 2.0


def check_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Return `mask`, broadcast to the shape of `x`."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"mask must be a boolean tensor, True for real items; got {getattr(mask, 'dtype', type(mask))}"
        )
    if mask.shape == x.shape:
        return mask
    if mask.ndim > x.ndim or any(
        m not in (1, size) for m, size in zip(mask.shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, which does not broadcast to {tuple(x.shape)}")
    return mask.expand_as(x)


class Operation(NamedTuple):
    """A method's `"matrix"` or `"sort"`, or its `"spread"` or `"log_spread"` of the weights `weigh`."""

    name: str
    method: Method
    weigh: Weigh | None = None

    def with_default(self, temperature: Temperature) -> "Operation":
        """Projection's default temperature depends on how far the results range."""
        if temperature is not None or not isinstance(self.method, Projection):
            return self
        per_item = self.name == "sort" or self.weigh is own_rank
        return Operation(self.name, Projection("projection", _PROJECTION_REACH, per_item), self.weigh)

    def apply(self, x: Tensor, mask: Tensor | None, temperature: Temperature) -> Tensor:
        """The result for non-empty lists (B, n). Padding gets 0."""
        if not isinstance(temperature, Tensor):
            return self.with_default(temperature)._run(x, mask)
        factor = stretch(self.method, temperature.reshape(()), x)
        if self.name != "sort":
            return self._run(_times(x, factor), mask)
        factor = 1 / factor if isinstance(self.method, Projection) else factor  # it divides the ranks by τ
        return _times(self._run(_times(x, factor), mask), 1 / factor)

    def weights(self, lists: Packed) -> np.ndarray:
        (_, n), dtype = lists.x.shape, lists.x.dtype
        if self.weigh is None:
            return lists.x[:0]
        if lists.mask is None or self.weigh is own_rank:
            return tabulate_full(self.weigh, n, dtype)
        return tabulate(self.weigh, n, dtype, torch.from_numpy(lists.counts[:, None]))

    def _run(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Finite scores on the CPU go straight to a kernel, and others by way of slots."""
        fusable = is_fusable(x)
        if not fusable or (lists := pack(self.method, x, mask)) is None:
            return self._by_slots(x, mask, fusable)
        weights = self.weights(lists)

        def definition(x: Tensor) -> Tensor:
            if mask is not None:
                return self._by_slots(x, mask, False)
            rows = () if self.weigh is None else (torch.from_numpy(weights).expand_as(x),)
            return self._defined(x, torch.from_numpy(lists.counts[:, None]), *rows)

        return self._fused(x, lists, weights, definition)

    def _by_slots(self, x: Tensor, mask: Tensor | None, fusable: bool) -> Tensor:
        slots = Slots(x, mask)
        rows = () if self.weigh is None else (slots.weights(self.weigh),)

        def definition(x: Tensor) -> Tensor:
            return self._defined(x, slots.count, *rows)

        if fusable and (lists := pack(self.method, slots.x, slots.soft)) is not None:
            result = self._fused(slots.x, lists, as_array(rows[0]) if rows else lists.x[:0], definition)
        else:
            result = definition(slots.x)
        return getattr(slots, self.name)(result, *rows)

    def _defined(self, x: Tensor, count: Tensor, *weights: Tensor) -> Tensor:
        if self._takes_top_rows():
            return self.method.log_top(x, count, *weights, self.weigh.k)  # type: ignore
        check_memory(self.method, self.name, x, fused=False)
        return getattr(self.method, self.name)(x, count, *weights)

    def _fused(
        self, x: Tensor, lists: Packed, weights: np.ndarray, definition: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if self._takes_top_rows():
            return definition(x)
        check_memory(self.method, self.name, x, fused=True)
        result, pull_back = operate(self.method, self.name, lists, weights)
        linearised = torch.from_numpy(result), lambda by: torch.from_numpy(pull_back(as_array(by)))
        return fused(x, lambda _: linearised, definition)

    def _takes_top_rows(self) -> bool:
        """A softmax method's mass on the top k ranks takes only k rows, and so needs no kernel."""
        return self.name == "log_spread" and isinstance(self.method, Softmax)


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """Scale the finite entries, which stay finite."""
    finite, limit = x.isfinite(), torch.finfo(x.dtype).max
    return torch.where(finite, (torch.where(finite, x, 0) * factor).clamp(-limit, limit), x)

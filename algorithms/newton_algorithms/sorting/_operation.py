"""Applies a method to users' lists, by the quickest route that is right for them."""

import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised, fused
from newton_losses._core.torch_private import is_concrete, is_eager

from .._backends import kernels
from ._memory import check_memory
from ._methods import Temperature, choose_method
from ._padding import Packed, Slots
from ._rank_weights import RankWeights, own_rank, tabulate, tabulate_full

Choice = tuple[str, Temperature, str]  # the user's method, temperature and distribution


def pack_finite(x: Tensor, mask: Tensor | None) -> Packed | None:
    """Lists that are seen to need no `Slots`. Off the CPU, looking would stall the device."""
    return kernels("sorting", "cpu")["pack"](x, mask) if x.is_cpu and is_concrete(x) else None


class Operation:
    """The `Method`'s operation `name`, with the weights on the ranks and further `options` that it takes."""

    def __init__(self, name: str, choice: Choice, weigh: RankWeights | None = None, *options: int) -> None:
        self.temperature, self.weigh, self.options = choice[1], weigh, options
        self.method = choose_method(*choice, "rank" if weigh is own_rank else name)
        self.name = "rank" if weigh is own_rank and self.method.has_own_ranks else name

    def factor(self, temperature: Tensor, like: Tensor) -> Tensor:
        """The factor on the scores that has the effect of this temperature; NaN unless it is positive."""
        log = temperature.reshape(()).to(like).log().nan_to_num(torch.nan, torch.nan, torch.nan)
        return torch.exp(-self.method.temperature_power(self.name) * log)

    def apply(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The result for non-empty lists (B, n). Padding gets 0."""
        if not isinstance(self.temperature, Tensor):
            return self._run(x, mask)
        factor = self.factor(self.temperature, x)
        result = self._run(_times(x, factor), mask)
        return _times(result, 1 / factor) if self.name == "sort" else result

    def weights(self, lists: Packed) -> tuple[Tensor, ...]:
        """Nothing, or the weights of finite lists: a row for each, or one for all."""
        if self.weigh is None:
            return ()
        if lists.items is None or self.weigh is own_rank:
            return (tabulate_full(self.weigh, lists.x.shape[1], lists.x.dtype),)
        return (tabulate(self.weigh, lists.x.shape[1], lists.x.dtype, lists.count),)

    def linearise(self, lists: Packed, *weights: Tensor) -> Linearised | None:
        """The result and its derivative from a back end, if one has a kernel for them."""
        table, key = kernels("sorting", lists.x.device.type), (type(self.method), self.name)
        if (kernel := table.get((*key, type(self.weigh))) or table.get(key)) is None:
            return None
        check_memory(self.method, self.name, lists.x, fused=True)
        found = kernel(self.method, self.name, lists.x, lists.count, *weights)
        if found is None or lists.items is None:
            return found
        result, pull_back = found
        if self.name == "sort":
            return result, lambda cotangent: lists.to_items(pull_back(cotangent))
        return lists.to_items(result), lambda cotangent: lists.to_items(pull_back(lists.to_slots(cotangent)))

    def _run(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if (lists := pack_finite(x, mask)) is None:
            return self._unpacked(x, mask)
        weights = self.weights(lists)

        def definition(x: Tensor) -> Tensor:
            return self._definition(x, lists.count, weights) if mask is None else self.by_slots(x, mask)

        found = self.linearise(lists, *weights)
        return definition(x) if found is None else fused(x, found, definition)

    def _unpacked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        kernel = (
            kernels("sorting", x.device.type).get((type(self.method), "unpacked")) if is_concrete(x) else None
        )
        found = None if kernel is None else kernel(self.method, self.name, x, mask, self.weigh)
        if found is None and self.name == "rank" and is_eager(x) and not (x.is_cpu and is_concrete(x)):
            with torch.no_grad():
                found = self.method.linearised_ranks(x, mask)  # type: ignore[attr-defined]
        return self.by_slots(x, mask) if found is None else fused(x, found, lambda x: self.by_slots(x, mask))

    def by_slots(self, x: Tensor, mask: Tensor | None, *, fuse: bool = True) -> Tensor:
        """The result for any lists, from a kernel for packed ones if it may `fuse`."""
        slots = Slots(x, mask)
        weights = () if self.weigh is None else (slots.weights(self.weigh),)
        lists = Packed(slots.lists.x, slots.lists.count)  # `slots` moves the results back

        def definition(x: Tensor) -> Tensor:
            return self._definition(x, lists.count, weights)

        found = self.linearise(lists, *weights) if fuse and is_concrete(lists.x) else None
        result = definition(lists.x) if found is None else fused(lists.x, found, definition)
        return getattr(slots, self.name)(result, *weights)

    def _definition(self, x: Tensor, count: Tensor, weights: tuple[Tensor, ...]) -> Tensor:
        """The method's own operation, on packed lists."""
        check_memory(self.method, self.name, x, fused=False)
        return getattr(self.method, self.name)(
            x, count, *[row.expand_as(x) for row in weights], *self.options
        )


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """Scale the finite entries, which stay finite."""
    finite, limit = x.isfinite(), torch.finfo(x.dtype).max
    return torch.where(finite, (torch.where(finite, x, 0) * factor).clamp(-limit, limit), x)

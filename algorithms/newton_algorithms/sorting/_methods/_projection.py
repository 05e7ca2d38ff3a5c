"""Projection onto the permutahedron (Blondel et al., 2020), around one call of a solver on the host."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from newton_losses._core.operators import define_operator

from ..._backends import kernels
from ._method import Method, sorting_order

_EXACT = 1e-280  # a temperature at which `sort` shrinks no gap


def _find_blocks(excess: Tensor, count: Tensor) -> Tensor:
    """The first position of each position's block, in the rising isotonic regression of each row."""
    return kernels("sorting", "cpu")["blocks"](excess, count).to(excess.device)


_blocks = define_operator(
    "blocks", _find_blocks, lambda excess, _: excess.new_empty(excess.shape, dtype=torch.long), batched=2
)


def _project(point: Tensor, vertex: Tensor, count: Tensor) -> Tensor:
    """The nearest mix of the permutations of `vertex` to `point`. Both are in rising order."""
    excess = point - vertex
    blocks = _blocks(excess.detach(), count)
    excess = excess - excess.gather(1, blocks)  # a common offset would cost the mean its digits
    sums = torch.zeros_like(excess).scatter_add(1, blocks, excess)
    sizes = torch.zeros_like(excess).scatter_add(1, blocks, torch.ones_like(excess))
    return vertex + (excess - sums.gather(1, blocks) / sizes.gather(1, blocks))


@dataclass
class Projection(Method):
    per_item: bool = False  # whether each list divides the temperature by its length

    has_matrix = False

    @classmethod
    def at_default_temperature(cls, name: str, distribution: str, operation: str) -> Self:
        """Blends the ranks of scores within about 2 of each other, at any length of list.

        Sorted values stay exact: all that τ can do to them is to shrink the widest gaps.
        """
        return cls(name, _EXACT if operation == "sort" else 2.0, distribution, per_item=operation == "rank")

    def temperature_power(self, operation: str) -> float:
        return -1 if operation == "sort" else 1  # there τ divides the ranks

    def footprint(self, operation: str, n: int) -> int:
        return 8 * n

    def _scaled(self, x: Tensor, count: Tensor) -> Tensor:
        limit = torch.finfo(x.dtype).max / 4
        return ((x * count.clamp(min=1) if self.per_item else x) / self.temperature).clamp(-limit, limit)

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        values, ramp = x.gather(1, sorting_order(x, count)), torch.arange(x.shape[1], device=x.device)
        if self.temperature == _EXACT:
            return values
        return _project(self._scaled(ramp.to(x.dtype), count), values, count)

    def expectation(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        order = sorting_order(x, count)
        return x.scatter(1, order, _project(self._scaled(x.gather(1, order), count), weights, count))

    def expectation_hessian(self, x: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        """The results are piecewise linear."""
        return x.new_zeros(*x.shape, x.shape[1]), torch.arange(x.shape[1], device=x.device).expand_as(x)

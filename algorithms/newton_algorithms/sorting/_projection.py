"""Projection onto the permutahedron, defined in torch around one call of the pooling solver on the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._operator import define_operator
from ._kernels.projection import find_blocks


def _find_blocks(excess: Tensor, count: Tensor) -> Tensor:
    """The first position of each position's block, in the rising isotonic regression of each row."""
    rows = np.ascontiguousarray(excess.numpy(force=True), np.float64).reshape(-1, excess.shape[-1])
    firsts = np.tile(np.arange(rows.shape[1]), (len(rows), 1))
    find_blocks(rows, count.numpy(force=True).flatten(), firsts)
    return torch.from_numpy(firsts.reshape(excess.shape)).to(excess.device)


_blocks = define_operator(
    "blocks",
    "(Tensor excess, Tensor count) -> Tensor",
    _find_blocks,
    lambda excess, _: excess.new_empty(excess.shape, dtype=torch.long),
    batched=2,
)


def _project(point: Tensor, vertex: Tensor, count: Tensor) -> Tensor:
    """The nearest mix of the permutations of `vertex` to `point`. Both are in rising order."""
    excess = point - vertex
    blocks = _blocks(excess.detach(), count)
    excess = excess - excess.gather(1, blocks)  # a shared offset would cost the mean its digits
    sums = torch.zeros_like(excess).scatter_add(1, blocks, excess)
    sizes = torch.zeros_like(excess).scatter_add(1, blocks, torch.ones_like(excess))
    return vertex + (excess - sums.gather(1, blocks) / sizes.gather(1, blocks))


def _order(x: Tensor, count: Tensor) -> Tensor:
    return x.detach().masked_fill(torch.arange(x.shape[1], device=x.device) >= count, torch.inf).argsort(1)


class Projection(NamedTuple):
    name: str
    temperature: float
    per_item: bool = False  # whether each list divides the temperature by its length

    def _cooled(self, x: Tensor, count: Tensor) -> Tensor:
        limit = torch.finfo(x.dtype).max / 4
        return ((x * count.clamp(min=1) if self.per_item else x) / self.temperature).clamp(-limit, limit)

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        ramp = self._cooled(torch.arange(x.shape[1], dtype=x.dtype, device=x.device), count)
        values = x.gather(1, _order(x, count))
        return _project(ramp, values, count)

    def spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        order = _order(x, count)
        return x.scatter(1, order, _project(self._cooled(x.gather(1, order), count), weights, count))

    def spread_hessian(
        self, x: Tensor, count: Tensor, weights: Tensor, slopes: Tensor, bends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The shares are piecewise linear, and their Jacobian removes each block's mean."""
        order = _order(x, count)
        blocks = _blocks(self._cooled(x.gather(1, order), count) - weights, count)
        together = (blocks.unsqueeze(1) == blocks.unsqueeze(2)).to(x.dtype)
        factors = bends.unsqueeze(1) * self._cooled(torch.ones_like(x), count).square()
        hessians = together.mul_((-factors / together.sum(2)).unsqueeze(2))
        hessians.diagonal(dim1=1, dim2=2).add_(factors)
        return hessians, order

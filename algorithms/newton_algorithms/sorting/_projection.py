"""Projection onto the permutahedron, defined in torch around one call of the pooling solver on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._kernels.projection import find_blocks

_library = torch.library.Library("newton_algorithms", "FRAGMENT")
_library.define("blocks(Tensor excess, Tensor count) -> Tensor")


def _blocks(excess: Tensor, count: Tensor) -> Tensor:
    """The first position of each position's block, in the rising isotonic regression of each row."""
    firsts = np.tile(np.arange(excess.shape[1]), (len(excess), 1))
    rows = np.ascontiguousarray(excess.numpy(force=True), np.float64)
    find_blocks(rows, count.numpy(force=True).flatten(), firsts)
    return torch.from_numpy(firsts).to(excess.device)


def _batched_blocks(info: Any, dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
    excess, count = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(inputs, dims, strict=True)
    )
    return torch.ops.newton_algorithms.blocks(excess.flatten(0, 1), count.flatten(0, 1)).view(excess.shape), 0


_library.impl("blocks", _blocks, "CompositeExplicitAutograd")
torch.library.register_fake(
    "newton_algorithms::blocks",
    lambda excess, _: excess.new_empty(excess.shape, dtype=torch.long),
    lib=_library,
)
torch.library.register_vmap("newton_algorithms::blocks", _batched_blocks, lib=_library)


def _project(point: Tensor, vertex: Tensor, count: Tensor) -> Tensor:
    """The nearest mix of the permutations of `vertex` to `point`. Both are in rising order."""
    excess = point - vertex
    blocks = torch.ops.newton_algorithms.blocks(excess.detach(), count)
    excess = excess - excess.gather(1, blocks)  # a shared offset would cost the mean its digits
    sums = torch.zeros_like(excess).scatter_add(1, blocks, excess)
    sizes = torch.zeros_like(excess).scatter_add(1, blocks, torch.ones_like(excess))
    return vertex + (excess - sums.gather(1, blocks) / sizes.gather(1, blocks))


def _order(x: Tensor, count: Tensor) -> Tensor:
    return x.detach().masked_fill(torch.arange(x.shape[1], device=x.device) >= count, torch.inf).argsort(1)


class Projection(NamedTuple):
    name: str
    temperature: float

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        ramp = torch.arange(x.shape[1], dtype=x.dtype, device=x.device) / self.temperature
        values = x.gather(1, _order(x, count))
        return _project(ramp, values, count)

    def spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        order = _order(x, count)
        return x.scatter(1, order, _project(x.gather(1, order) / self.temperature, weights, count))

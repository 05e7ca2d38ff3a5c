"""Weights on the ranks. Each maps ranks from 1, and a list's length, to rising weights."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class RankWeights(Hashable, Protocol):
    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor: ...


def own_rank(ranks: Tensor, length: Tensor | int) -> Tensor:
    return ranks


# Named tuples, since torch.compile before 2.13 cannot build a frozen dataclass.
class AmongTop(NamedTuple):
    k: int

    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        return ranks > length - self.k


class Discount(NamedTuple):
    """1/log₂(1 + place) on the best `k` places, or on all."""

    k: int | None

    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        places = (length + 1 - ranks).clamp(min=1)
        discounts = 1 / torch.log2(1 + places)
        return discounts if self.k is None else discounts * (places <= self.k)


class Reciprocal(NamedTuple):
    """1/place on the best `k` places, or on all."""

    k: int | None

    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        places = (length + 1 - ranks).clamp(min=1)
        return 1 / places if self.k is None else (places <= self.k) / places


def tabulate(weigh: RankWeights, n: int, dtype: torch.dtype, length: Tensor | int) -> Tensor:
    """A row of n weights for each length (B, 1), or one row where the length makes no difference."""
    return weigh(torch.arange(1, n + 1, dtype=dtype, device="cpu"), length).to(dtype).view(-1, n)


@lru_cache(maxsize=16, typed=True)
@torch.inference_mode(False)  # a later call may need a gradient
def tabulate_full(weigh: RankWeights, n: int, dtype: torch.dtype) -> Tensor:
    return tabulate(weigh, n, dtype, n)

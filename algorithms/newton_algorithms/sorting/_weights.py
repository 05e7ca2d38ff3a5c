"""Weights for the items to share. Each maps ranks from 1, and a list's length, to rising weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

Weigh = Callable[[Tensor, Tensor | int], Tensor]


def own_rank(ranks: Tensor, length: Tensor | int) -> Tensor:
    return ranks


@dataclass(frozen=True)
class AmongTop:
    k: int

    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        return ranks > length - self.k


@dataclass(frozen=True)
class Discount:
    """1/log₂(1 + place) on the best `k` places, or on all."""

    k: int | None

    def __call__(self, ranks: Tensor, length: Tensor | int) -> Tensor:
        places = (length + 1 - ranks).clamp(min=1)
        discounts = 1 / torch.log2(1 + places)
        return discounts if self.k is None else discounts * (places <= self.k)


def tabulate(weigh: Weigh, n: int, dtype: np.dtype, length: Tensor | int) -> np.ndarray:
    """A row of n weights for each length (B, 1), or one row where the length makes no difference."""
    ranks = torch.from_numpy(np.arange(1, n + 1, dtype=dtype))
    return weigh(ranks, length).numpy().astype(dtype, copy=False).reshape(-1, n)


tabulate_full = lru_cache(maxsize=16)(lambda weigh, n, dtype: tabulate(weigh, n, dtype, n))

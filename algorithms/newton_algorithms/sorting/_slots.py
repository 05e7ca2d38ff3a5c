"""Brings lists with padding, infinite scores or NaNs into the form that methods take, and results back."""

import math

import torch
from torch import Tensor

from ._distributions import LOG_ZERO
from ._weights import Weigh


class Slots:
    """Lists (B, n), packed into slots: finite scores, then −inf, then +inf, then padding.

    Only the first `count` slots of `x`, where `soft` holds, are sorted softly.
    """

    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        self.original, n = x, x.shape[1]
        kinds = (x == -math.inf) + 2 * (x == math.inf)
        kinds = kinds if mask is None else torch.where(mask, kinds, 3)
        positions = torch.arange(n, device=x.device)
        tally = (kinds.unsqueeze(1) == torch.arange(4, device=x.device).unsqueeze(1)).flatten(1).cumsum(1)
        self.slots = tally.gather(1, torch.add(positions, kinds, alpha=n)) - 1
        self.count, not_above, self.length, _ = tally[:, n - 1 :: n].split(1, 1)
        self.soft, self.real = positions < self.count, positions < self.length
        moved = torch.where(self.soft, not_above - self.count, -self.count)
        self.ranks = positions + moved * (positions < not_above)  # of each slot, from 0
        finite = torch.where(kinds == 0, x, 0)
        unknown = finite.isnan()
        self.poison = torch.where(unknown.any(1, keepdim=True), math.nan, 1).to(x.dtype)
        self.x = x.scatter(1, self.slots, finite.masked_fill(unknown, 0))

    def weights(self, weigh: Weigh) -> Tensor:
        dtype = self.x.dtype
        return torch.where(self.real, weigh((self.ranks + 1).to(dtype), self.length), 0).to(dtype)

    # Each of these completes a method's result of the same name.

    def spread(self, shares: Tensor, weights: Tensor) -> Tensor:
        return (torch.where(self.soft, shares, weights) * self.poison).gather(1, self.slots)

    def log_spread(self, logs: Tensor, weights: Tensor) -> Tensor:
        return self.spread(logs, weights.log().clamp(min=LOG_ZERO))

    def sort(self, values: Tensor) -> Tensor:
        hard = torch.where(self.real, self.x.scatter(1, self.slots, self.original), 0)
        return values.scatter(1, self.ranks, torch.where(self.soft, values, hard) * self.poison)

    def matrix(self, p: Tensor) -> Tensor:
        both = self.soft.unsqueeze(1) & self.soft.unsqueeze(2)
        p = torch.where(both, p, self.real.to(p.dtype).diag_embed())
        p = (p * self.poison.unsqueeze(2)).gather(2, self.slots.unsqueeze(1).expand_as(p))
        return p.scatter(1, self.ranks.unsqueeze(2).expand_as(p), p)

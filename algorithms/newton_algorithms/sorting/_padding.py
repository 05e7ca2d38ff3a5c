"""Brings lists with padding, infinite scores or NaNs into the form that methods take, and results back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._methods._distributions import LOG_ZERO
from ._rank_weights import RankWeights

Lists = tuple[Tensor, Tensor, Tensor | None]  # a loss's scores, labels and mask, each (B, n)


def check_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Return `mask`, broadcast to the shape of `x`."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"mask must be a boolean tensor, True for real items; got {getattr(mask, 'dtype', type(mask))}"
        )
    try:
        return mask if mask.shape == x.shape else mask.expand_as(x)
    except RuntimeError:
        raise ValueError(
            f"mask of shape {tuple(mask.shape)} does not broadcast to {tuple(x.shape)}"
        ) from None


def masked(x: Tensor, mask: Tensor | None, fill: float = 0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


class Packed(NamedTuple):
    """Lists (B, n) with the `count` (B, 1) scores to be sorted softly in their first slots, then zeros."""

    x: Tensor
    count: Tensor  # type: ignore[assignment]
    items: Tensor | None = None  # in each slot; None if nothing has moved

    def to_slots(self, by_item: Tensor) -> Tensor:
        return by_item if self.items is None else by_item.gather(-1, _along(self.items, by_item))

    def to_items(self, by_slot: Tensor) -> Tensor:
        return by_slot if self.items is None else by_slot.scatter(-1, _along(self.items, by_slot), by_slot)


def _along(index: Tensor, x: Tensor) -> Tensor:
    return index if x.ndim == 2 else index.unsqueeze(1).expand_as(x)


def left_out(x: Tensor, mask: Tensor | None) -> Tensor:
    """True for padding and infinite scores."""
    return x.isinf() if mask is None else x.isinf() >= mask


def pack(x: Tensor, kinds: Tensor) -> tuple[Packed, Tensor]:
    """Order the items by their kinds, and keep the scores of kind 0. Also returns the kind in each slot."""
    kinds, items = kinds.sort(dim=1, stable=True)
    count = (kinds == 0).sum(1, keepdim=True)
    return Packed(x.gather(1, items).masked_fill(kinds.bool(), 0), count, items), kinds


class Slots:
    """Any lists (B, n), packed: finite scores, then −inf, then +inf, then padding."""

    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        lists, kinds = pack(x, masked((x == -math.inf) + 2 * (x == math.inf), mask, 3))
        self.soft, self.real, lowest, unknown = kinds == 0, kinds < 3, kinds == 1, lists.x.isnan()
        shift = self.soft * lowest.sum(1, keepdim=True) - lowest * lists.count
        self.ranks = torch.arange(x.shape[1], device=x.device) + shift  # of each slot, from 0
        self.nan_factor = torch.where(unknown.any(1, keepdim=True), math.nan, 1).to(x.dtype)
        self.scores, self.lists = x, Packed(lists.x.masked_fill(unknown, 0), lists.count, lists.items)

    def weights(self, weigh: RankWeights) -> Tensor:
        dtype, length = self.scores.dtype, self.real.sum(1, keepdim=True)
        return masked(weigh((self.ranks + 1).to(dtype), length), self.real).to(dtype)

    # Each of these completes a method's result of the same name.

    def expectation(self, values: Tensor, weights: Tensor) -> Tensor:
        return self.lists.to_items(torch.where(self.soft, values, weights) * self.nan_factor)

    rank = expectation

    def log_top(self, logs: Tensor, weights: Tensor) -> Tensor:
        return self.expectation(logs, weights.log().clamp(min=LOG_ZERO))

    def sort(self, values: Tensor) -> Tensor:
        hard = masked(self.lists.to_slots(self.scores), self.real)
        return values.scatter(1, self.ranks, torch.where(self.soft, values, hard) * self.nan_factor)

    def matrix(self, p: Tensor) -> Tensor:
        both = self.soft.unsqueeze(1) & self.soft.unsqueeze(2)
        p = torch.where(both, p, self.real.to(p.dtype).diag_embed())
        p = self.lists.to_items(p * self.nan_factor.unsqueeze(2))
        return p.scatter(1, self.ranks.unsqueeze(2).expand_as(p), p)

"""Sums of Laplace distributions (LapSum; Struski et al., 2025, arXiv 2503.06242).

With u = x/τ and F the Laplace distribution function, S(b) = Σᵢ F(b − uᵢ) is a soft count of the items below
b. The threshold bᵣ solves S(bᵣ) = r, and P[r, i] = F(bᵣ − uᵢ) − F(bᵣ₋₁ − uᵢ). Between two neighbouring items
S is a sum of two exponentials, so one sort and two scans give every threshold.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from newton_losses._core.autograd import Linearised

from .._spread import DEFAULT_STEEPNESS, default_steepness
from ._distributions import LOG_ZERO
from ._method import Method, sorting_order
from ._softmax import LARGEST_GAP

# Items this many temperatures apart share less than float64 resolves, even with a threshold between them.
WIDE_GAP = 80.0


def _decayed_sums(gaps: Tensor, upward: Tensor, downward: Tensor) -> tuple[Tensor, Tensor]:
    """At each position, Σ e^−distance · value over `upward` at or below it, and `downward` at or above it.

    A scan by doubling, since `logcumsumexp` takes no signs and its second derivative can be NaN.
    """
    sums, spans, step = torch.stack([upward, downward.flip(1)]), torch.stack([gaps, gaps.flip(1)]), 1
    spans = pad(spans, (1, 0))
    while step < upward.shape[1]:
        sums = sums + torch.exp(-spans) * pad(sums, (step, -step))
        spans, step = spans + pad(spans, (step, -step)), 2 * step
    return sums[0], sums[1].flip(1)


class _Thresholds(NamedTuple):
    """Each has `below` items under it, and lies `offset` temperatures above a `share` of the gap there."""

    below: Tensor
    share: Tensor
    offset: Tensor


class _SortedLists:
    """Lists in rising order. Padding follows at wide gaps, where it has no effect on the real items."""

    def __init__(self, method: "Laplace", x: Tensor, count: Tensor) -> None:
        self.order, self.positions = sorting_order(x, count), torch.arange(x.shape[1], device=x.device)
        self.values, self.real = x.gather(1, self.order), self.positions < count
        self.steepness = method.steepness(self.values.detach(), torch.zeros_like(count), count)
        gaps = (self.values.diff() * self.steepness).clamp(max=WIDE_GAP)
        self.gaps = torch.where(self.real[:, 1:], gaps, WIDE_GAP)
        self.lower_mass, self.upper_mass = _decayed_sums(self.gaps, torch.ones_like(x), torch.ones_like(x))

    def to_items(self, by_position: Tensor) -> Tensor:
        return by_position.scatter(1, self.order, by_position)

    def _gap_at(self, below: Tensor) -> Tensor:
        return pad(self.gaps, (1, 1), value=WIDE_GAP).gather(1, below)

    def thresholds(self, ranks: Tensor | None = None) -> _Thresholds:
        """For `ranks` (B, m), or else for 1 to n − 1."""
        ranks = torch.zeros_like(self.order[:, 1:]) + self.positions[1:] if ranks is None else ranks
        soft_counts = self.positions + (1 + self.upper_mass - self.lower_mass).detach() / 2
        below = torch.searchsorted(soft_counts.contiguous(), ranks.to(soft_counts.dtype))
        lower = pad(self.lower_mass, (1, 0), value=1.0).gather(1, below)
        upper = pad(self.upper_mass, (0, 1), value=1.0).gather(1, below)
        excess = (ranks - below).to(lower.dtype)
        size = excess.abs().clamp(min=1)
        root = size + torch.sqrt(size * size + lower * upper * torch.exp(-self._gap_at(below)))
        ratio = torch.where(excess > 0, root, lower) / torch.where(excess < 0, root, upper)
        return _Thresholds(below, (excess.sign() + 1) / 2, ratio.log() / (2 - excess.sign().abs()))

    def tails(self, thresholds: _Thresholds) -> tuple[Tensor, Tensor]:
        """½e^−distance from each threshold to the item under it, and to the item over it."""
        gap, (_, share, offset) = self._gap_at(thresholds.below), thresholds
        return torch.exp(-share * gap - offset) / 2, torch.exp((share - 1) * gap + offset) / 2

    def anchors(self, thresholds: _Thresholds) -> tuple[Tensor, Tensor]:
        """The two scores, often the same, from whose middle each threshold's offset is counted."""
        below, last = thresholds.below, self.values.shape[1] - 1
        ends = below - (thresholds.share < 1).long(), below - (thresholds.share == 0).long()
        return self.values.gather(1, ends[0].clamp(0, last)), self.values.gather(1, ends[1].clamp(0, last))

    def heights(self, thresholds: _Thresholds, x: Tensor) -> Tensor:
        """bᵣ − uᵢ as (B, threshold, item), with no gap cut short."""
        low, high = ((anchor.unsqueeze(2) - x.unsqueeze(1)) / 2 for anchor in self.anchors(thresholds))
        heights = (low + high) * self.steepness.unsqueeze(2) + thresholds.offset.unsqueeze(2)
        return heights.clamp(-LARGEST_GAP, LARGEST_GAP)


@dataclass
class Laplace(Method):
    follows_spread: bool = False  # whether each list takes `default_steepness` in place of 1/τ

    has_own_ranks = True

    @classmethod
    def at_default_temperature(cls, name: str, distribution: str, operation: str) -> Self:
        return cls(name, 1 / DEFAULT_STEEPNESS, distribution, follows_spread=True)

    def footprint(self, operation: str, n: int) -> int:
        return 24 * n * n if operation in ("matrix", "loss") else 16 * n * (n.bit_length() + 2)

    def steepness(self, values: Tensor, first: Tensor, stop: Tensor) -> Tensor:
        """1/τ as (B, 1), for rows whose finite scores stand in rising order from `first` to `stop`."""
        if self.follows_spread:
            return default_steepness(values, first, stop)
        return torch.full_like(
            stop, min(1 / self.temperature, torch.finfo(values.dtype).max), dtype=values.dtype
        )

    def rank(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        """½ + S(uᵢ), counted from the first of the ranks in `weights`."""
        lists = _SortedLists(self, x, count)
        return lists.to_items(weights + (lists.upper_mass - lists.lower_mass) / 2)

    def expectation(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        """The lowest weight, plus each step of the weights times the membership above its threshold."""
        lists = _SortedLists(self, x, count)
        thresholds, steps = lists.thresholds(), weights.diff() * lists.real[:, 1:]

        def by_gap(amounts: Tensor) -> Tensor:
            return pad(torch.zeros_like(x), (0, 1)).scatter_add(1, thresholds.below, amounts)

        under, over = lists.tails(thresholds)
        lost, won = _decayed_sums(lists.gaps, by_gap(steps * over)[:, :-1], by_gap(steps * under)[:, 1:])
        return lists.to_items(weights[:, :1] + by_gap(steps)[:, :-1].cumsum(1) + (won - lost))

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        """The exact sort plus a shift. That depends on the gaps alone, so an offset costs it no digits."""
        lists = _SortedLists(self, x, count)
        thresholds, u = lists.thresholds(), pad(lists.gaps.cumsum(1), (1, 0))
        (lower, upper), (under, over) = _decayed_sums(lists.gaps, u, u), lists.tails(thresholds)
        crossing = over * pad(upper, (0, 1)).gather(1, thresholds.below)
        crossing = crossing - under * pad(lower, (1, 0)).gather(1, thresholds.below)
        passed = torch.zeros_like(pad(lists.order, (0, 1)))
        rows = passed.scatter_add(1, thresholds.below, torch.ones_like(thresholds.below))[:, :-1].cumsum(1)
        shifts = (-u).scatter_add(1, rows, u) + pad(crossing, (1, 1)).diff()
        return lists.values + shifts / lists.steepness

    def logits(self, x: Tensor, count: Tensor, ranks: Tensor) -> Tensor:
        lists = _SortedLists(self, x, count)
        thresholds, inner = lists.thresholds(), lists.real[:, 1:]
        heights = torch.where(inner.unsqueeze(2), lists.heights(thresholds, x), LARGEST_GAP)
        low, high = (
            pad(heights, (0, 0, 1, 0), value=-LARGEST_GAP),
            pad(heights, (0, 0, 0, 1), value=LARGEST_GAP),
        )
        # A difference of heights would lose a row's width for the items far from it.
        widths = sum(pad(anchor, (1, 1)).diff() / 2 for anchor in lists.anchors(thresholds)) * lists.steepness
        widths = (widths + pad(thresholds.offset, (1, 1)).diff()).clamp(1 / x.shape[1], WIDE_GAP)
        widths = torch.where(pad(inner, (0, 1)) & (lists.positions > 0), widths, WIDE_GAP)
        is_inside = (low < 0) & (high > 0)
        inside = -(torch.expm1(low.clamp(max=0)) + torch.expm1(-high.clamp(min=0))) / 2
        outside = torch.minimum(high, -low) + (-torch.expm1(-widths) / 2).log().unsqueeze(2)
        log_p = torch.where(is_inside, torch.where(is_inside, inside, 1).log(), outside)
        return log_p.gather(1, ranks.unsqueeze(2).expand(len(x), -1, x.shape[1]))

    def log_top(self, x: Tensor, count: Tensor, weights: Tensor, k: int) -> Tensor:
        """log F(uᵢ − b), for weights of 0 and 1."""
        lists = _SortedLists(self, x, count)
        outside = ((weights == 0) & lists.real).sum(1, keepdim=True)
        height = lists.heights(lists.thresholds(outside), x).squeeze(1)
        logs = torch.where(height < 0, torch.log1p(-height.clamp(max=0).exp() / 2), -height - math.log(2))
        return torch.where(outside == count, LOG_ZERO, logs * (outside > 0))

    def rank_hessian(
        self, x: Tensor, count: Tensor, weights: Tensor, slopes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each pair of items adds (sᵢ − sⱼ)·F(uᵢ − uⱼ) to the loss."""
        lists = _SortedLists(self, x, count)
        u, slopes = pad(lists.gaps.cumsum(1), (1, 0)).unsqueeze(2), slopes.gather(1, lists.order).unsqueeze(2)
        pairs = ((slopes - slopes.mT) * (u.mT - u).clamp(max=0).exp()).tril() * lists.real.unsqueeze(2)
        pairs = (pairs + pairs.mT) * (lists.steepness.square() / 2).unsqueeze(2)
        return pairs - pairs.sum(2).diag_embed(), lists.order

    def expectation_hessian(
        self, x: Tensor, count: Tensor, weights: Tensor, slopes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A threshold b moves by the shares p, and adds Σᵢ step·(sᵢ − pᵀs)·F″(uᵢ − b)·(eᵢ − p)(eᵢ − p)ᵀ."""
        lists = _SortedLists(self, x, count)
        thresholds, slopes = lists.thresholds(), slopes.gather(1, lists.order).unsqueeze(1)
        logs = torch.where(lists.real.unsqueeze(1), -lists.heights(thresholds, lists.values).abs(), LOG_ZERO)
        shares, steps = logs.softmax(2), weights.diff() * lists.real[:, 1:] * lists.steepness.square() / 2
        bends = (slopes - (shares * slopes).sum(2, keepdim=True)) * logs.exp() * steps.unsqueeze(2)
        bends = torch.where(lists.positions < thresholds.below.unsqueeze(2), bends, -bends)
        half = shares.mT @ (shares * bends.sum(2, keepdim=True) / 2 - bends)
        return half + half.mT + bends.sum(1).diag_embed(), lists.order

    def linearised_ranks(self, x: Tensor, mask: Tensor | None) -> Linearised:
        """`rank` of any lists and its gradient, in few operations, which is what counts on a GPU."""
        values, order = (x if mask is None else x.masked_fill(~mask, math.nan)).sort(dim=1, stable=True)
        steepness = self.steepness(values, values.isneginf().sum(1, True), (values < math.inf).sum(1, True))
        gaps = ((values - values.roll(1, 1)) * steepness).nan_to_num(WIDE_GAP / 2).clamp(0, WIDE_GAP / 2)
        zero_or_nan = (x if mask is None else x.masked_fill(~mask, 0)).clamp(0, 0)
        u = (gaps + zero_or_nan).cumsum(1)
        both_ways = torch.stack([u, -u.flip(1)])
        masses = (both_ways.logcumsumexp(2) - both_ways).exp()
        lower, upper = masses.unbind()
        ranks = torch.arange(1, x.shape[1] + 1, dtype=x.dtype, device=x.device)
        ranks = ranks.add(upper.flip(1) - lower, alpha=0.5).cummax(1)[0]  # rounding must not swap neighbours
        ranks = ranks.scatter(1, order, ranks)

        def pull_back(cotangent: Tensor) -> Tensor:
            orders = torch.stack([order, order.flip(1)])
            cotangent = cotangent if mask is None else cotangent.masked_fill(~mask, 0)
            # The ranks' sum is constant, so a shift that makes the cotangent positive changes nothing.
            pushes = (cotangent - cotangent.amin(1, True)).expand_as(orders).gather(2, orders)
            flows = (
                ((both_ways + pushes.log()).logcumsumexp(2) - both_ways)
                .exp()
                .addcmul(pushes, masses, value=-1)
            )
            gradient = zero_or_nan.addcmul(flows.scatter(2, orders, flows).sum(0), steepness, value=-0.5)
            return gradient if mask is None else gradient.masked_fill(~mask, 0)

        return ranks if mask is None else ranks.masked_fill(~mask, 0), pull_back

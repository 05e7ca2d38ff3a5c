"""NeuralSort and SoftSort, defined in torch.

In both, the logit of the item at sorted position q in row r is, up to a constant, −Σ (1 + growth·k)·gapₖ/τ
over the gaps from r to q, with k counting from 0. SoftSort has growth 0 and NeuralSort 2. Unlike the
published formula this sum has no cancellation, and unlike |·| it leaves tied scores a gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._distributions import LOG_ZERO, log_sum_exp

GROWTH = {"neural_sort": 2.0, "soft_sort": 0.0}
WIDEST_GAP = 1e20


class Softmax(NamedTuple):
    name: str
    temperature: float

    def _tolls(self, x: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """The weights (..., rank, gap) of each gap for the positions above it, and for those below."""
        steps = torch.arange(x.shape[1] - 1, dtype=x.dtype, device=x.device) - ranks.unsqueeze(-1)
        growth = GROWTH[self.name]
        return (1 + growth * steps) * (steps >= 0), (1 - growth * (steps + 1)) * (steps < 0)

    def _log_rows(self, x: Tensor, count: Tensor, ranks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """log P (B, rank, position) for `ranks` (B, rank) or all of them, and the item at each position."""
        positions = torch.arange(x.shape[1], device=x.device)
        real = positions < count
        order = x.detach().masked_fill(~real, torch.inf).argsort(dim=1, stable=True)
        values = x.gather(1, order)
        gaps = (values.diff() * real[:, 1:] / self.temperature).clamp(max=WIDEST_GAP).unsqueeze(1)
        up, down = self._tolls(x, positions if ranks is None else ranks)
        costs = pad((up * gaps).cumsum(2), (1, 0)) + pad((down * gaps).flip(2).cumsum(2).flip(2), (0, 1))
        return torch.where(real.unsqueeze(1), -costs, LOG_ZERO).log_softmax(2), order

    def matrix(self, x: Tensor, count: Tensor) -> Tensor:
        log_p, order = self._log_rows(x, count)
        return log_p.exp().gather(2, order.argsort(1).unsqueeze(1).expand_as(log_p))

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        log_p, order = self._log_rows(x, count)
        return (log_p.exp() * x.gather(1, order).unsqueeze(1)).sum(2)

    def spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        """P's columns do not sum to 1. Unless they are scaled to, a higher score can get a lower rank."""
        log_p, order = self._log_rows(x, count)
        real = torch.arange(x.shape[1], device=x.device) < count
        columns = torch.where(real.unsqueeze(2), log_p, LOG_ZERO).softmax(1)
        return x.scatter(1, order, (columns * weights.unsqueeze(2)).sum(1))

    def spread_hessian(
        self, x: Tensor, count: Tensor, weights: Tensor, slopes: Tensor, bends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """By gap t, log P[r, q] has the slope toll[r, t]·(P[r, t + 1:].sum() − [q > t]), so products do."""
        log_p, order = self._log_rows(x, count)
        positions = torch.arange(x.shape[1], device=x.device)
        real, above = (positions < count).unsqueeze(2), (positions[:, None] > positions[:-1]).to(x.dtype)
        toll = torch.sub(*self._tolls(x, positions)) / self.temperature
        p, slopes = log_p.exp(), slopes.gather(1, order).unsqueeze(2)
        columns = p.mul(real).mT  # (position, rank). Each has at least 1/n, from the rank of its own position
        columns = columns / columns.sum(2, keepdim=True).masked_fill_(~real, 1)
        weights = weights.unsqueeze(1)
        offsets = columns * (weights - (columns * weights).sum(2, keepdim=True))
        beyond = p @ above
        paid = toll * beyond
        jacobian, drift = (mix @ paid - (mix @ toll) * above for mix in (offsets, columns))
        by_log_p = (offsets * slopes).mT
        by_gap = toll * (by_log_p @ above - by_log_p.sum(2, keepdim=True) * beyond)
        upper = (toll - paid).mT @ by_gap - by_gap.mT @ paid
        across = jacobian.mT @ (bends[:, None, None] / 2 * jacobian - slopes * drift)
        by_gaps = upper.triu() + upper.triu(1).mT + across + across.mT
        return pad(by_gaps, (1, 1, 1, 1)).diff(dim=1).diff(dim=2), order

    def log_top(self, x: Tensor, count: Tensor, weights: Tensor, k: int) -> Tensor:
        """The log of wᵀP, for weights that are zero below the last k ranks."""
        ranks = count - 1 - torch.arange(min(k, x.shape[1]), device=x.device)
        log_p, order = self._log_rows(x, count, ranks.clamp(min=0))
        log_weights = (weights.gather(1, ranks.clamp(min=0)) * (ranks >= 0)).log().clamp(min=LOG_ZERO)
        return x.scatter(1, order, log_sum_exp(log_p + log_weights.unsqueeze(2), 1).squeeze(1))

    def log_mass(self, x: Tensor, count: Tensor, groups: Tensor) -> Tensor:
        log_p, order = self._log_rows(x, count)
        real = torch.arange(x.shape[1], device=x.device) < count
        log_p = torch.where(real.unsqueeze(2), log_p, LOG_ZERO).mT
        groups = groups.gather(1, order).clamp(max=x.shape[1] - 1).unsqueeze(2).expand_as(log_p)
        peaks = torch.full_like(log_p, LOG_ZERO).scatter_reduce(1, groups, log_p.detach(), "amax")
        sums = torch.zeros_like(log_p).scatter_add(1, groups, (log_p - peaks.gather(1, groups)).exp())
        return peaks + torch.where(sums > 0, sums, 1).log()

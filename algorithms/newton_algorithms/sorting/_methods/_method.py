"""What a sorting method is."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ._distributions import LOG_ZERO, log_sum_exp


@dataclass
class Method:
    """A relaxation of sorting, defined in torch. A subclass writes `logits`, or overrides the operations.

    They take lists x (B, n) whose first `count` (B, 1) entries are real and finite. The other entries are
    zero, and what an operation returns for them is ignored.
    """

    name: str
    temperature: float
    distribution: str

    has_matrix: ClassVar[bool] = True
    # Whether ranks are an operation `rank` of their own, and not the `expectation` of 1, …, n. Such a method
    # also has `linearised_ranks`, for lists that have not been packed.
    has_own_ranks: ClassVar[bool] = False
    # Optional: maps `expectation`'s arguments, and a linear loss's slopes (B, n) by its results, to the
    # loss's Hessians (B, n, n) and the item of each row. `rank_hessian` is its like for `rank`.
    expectation_hessian: ClassVar[Any] = None

    @classmethod
    def at_default_temperature(cls, name: str, distribution: str, operation: str) -> Self:
        return cls(name, 0.1, distribution)

    def temperature_power(self, operation: str) -> float:
        """Scores times τ to minus this power act at temperature 1 as the scores do at τ."""
        return 1

    def layers(self, n: int) -> int:
        """How many times each item is mixed, which is what a kernel keeps for the gradient."""
        return 1

    def footprint(self, operation: str, n: int) -> int:
        """About how many numbers the definition and its gradient hold for one list."""
        return 8 * n * (1 if operation == "log_top" else n)

    def logits(self, x: Tensor, count: Tensor, ranks: Tensor) -> Tensor:
        """(B, rank, item), for `ranks` (B or 1, rank) counted from 0. A row of P is their softmax."""
        raise NotImplementedError

    def log_matrix(self, x: Tensor, count: Tensor, ranks: Tensor | None = None) -> Tensor:
        items = torch.arange(x.shape[1], device=x.device).unsqueeze(0)
        ranks = items if ranks is None else ranks
        logits = torch.where((items < count).unsqueeze(1), self.logits(x, count, ranks), LOG_ZERO)
        return torch.where((ranks < count).unsqueeze(2), logits.log_softmax(2), LOG_ZERO)

    def matrix(self, x: Tensor, count: Tensor) -> Tensor:
        """P, as (B, rank, item)."""
        return self.log_matrix(x, count).exp()

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        return (self.matrix(x, count) * x.unsqueeze(1)).sum(2)

    def expectation(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        """Each item's mean, over its soft ranks, of rising `weights` (B, rank)."""
        # Unless P's columns are scaled to sum to 1, a higher score can get a lower rank.
        return (self.log_matrix(x, count).softmax(1) * weights.unsqueeze(2)).sum(1)

    def log_top(self, x: Tensor, count: Tensor, weights: Tensor, k: int) -> Tensor:
        """The log of wᵀP, for weights that are zero below the last k ranks."""
        ranks = count - 1 - torch.arange(min(k, x.shape[1]), device=x.device)
        log_weights = (weights.gather(1, ranks.clamp(min=0)) * (ranks >= 0)).log().clamp(min=LOG_ZERO)
        log_p = self.log_matrix(x, count, ranks.clamp(min=0))
        return log_sum_exp(log_p + log_weights.unsqueeze(2), 1).squeeze(1)

    def log_mass(self, x: Tensor, count: Tensor, groups: Tensor) -> Tensor:
        """The log of each rank's mass on each of the items' `groups`, as (B, group, rank)."""
        log_p = self.log_matrix(x, count).mT
        groups = groups.clamp(max=x.shape[1] - 1).unsqueeze(2).expand_as(log_p)
        peaks = torch.full_like(log_p, LOG_ZERO).scatter_reduce(1, groups, log_p.detach(), "amax")
        sums = torch.zeros_like(log_p).scatter_add(1, groups, (log_p - peaks.gather(1, groups)).exp())
        return peaks + torch.where(sums > 0, sums, 1).log()


def sorting_order(x: Tensor, count: Tensor) -> Tensor:
    """The item at each sorted position. Padding stays last."""
    padding = torch.arange(x.shape[1], device=x.device) >= count
    return x.detach().masked_fill(padding, torch.inf).argsort(dim=1, stable=True)

"""Brings users' lists into the form that methods take, and the results back."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._dispatch import fused, is_fusable
from ._distributions import LOG_ZERO
from ._launch import operate
from ._memory import check_memory
from ._methods import Method, Temperature, stretch
from ._projection import Projection
from ._softmax import Softmax

# The weights of the ranks (from 1, in a list of the given length), which must not fall.
Weigh = Callable[[Tensor, Tensor | int], Tensor]

# By default, projection blends scores that lie within about this distance, at any length of list.
_PROJECTION_REACH = 2.0


def _among_top(k: int) -> Weigh:
    return lambda ranks, length: ranks > length - k


def check_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Return `mask`, broadcast to the shape of `x`."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"mask must be a boolean tensor, True for real items; got {getattr(mask, 'dtype', type(mask))}"
        )
    if mask.shape == x.shape:
        return mask
    if mask.ndim > x.ndim or any(
        m not in (1, size) for m, size in zip(mask.shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, which does not broadcast to {tuple(x.shape)}")
    return mask.expand_as(x)


class Lists:
    """Non-empty lists (B, n), packed into slots: finite scores, then −inf, then +inf, then padding.

    Only the finite scores are sorted softly. Where all are seen to be finite, `count` is None.
    """

    def __init__(self, x: Tensor, mask: Tensor | None, method: Method, temperature: Temperature) -> None:
        self.method, self.temperature, self.fusable = method, temperature, is_fusable(x)
        self.original = self.x = x
        self.count: Tensor | None = None
        n = x.shape[1]
        if self.fusable and mask is None and np.isfinite(x.numpy(force=True)).all():
            return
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

    def _run(self, operation: str, x: Tensor, method: Method, *weights: Tensor) -> Tensor:
        def definition(x: Tensor) -> Tensor:
            check_memory(method, operation, x, fused=False)
            return getattr(method, operation)(x, self._counts(), *(w.expand_as(x) for w in weights))

        if not self.fusable:
            return definition(x)
        check_memory(method, operation, x, fused=True)
        return fused(x, lambda x, _: operate(method, operation, x, self.count, *weights), definition)

    def _counts(self) -> Tensor:
        batch, n = self.x.shape
        return torch.full((batch, 1), n, device="cpu") if self.count is None else self.count

    def _softness(self, span: Tensor | float) -> tuple[Method, Tensor | None]:
        """The method, and a factor for the scores. `span` is how far the results range, for projection."""
        if isinstance(self.temperature, Tensor):
            return self.method, stretch(self.method, self.temperature.reshape(()), self.x)
        if self.temperature is not None or not isinstance(self.method, Projection):
            return self.method, None
        if isinstance(span, Tensor):
            return Projection("projection", _PROJECTION_REACH), span.clamp(min=1).to(self.x.dtype)
        return Projection("projection", _PROJECTION_REACH / span), None

    def _times(self, factor: Tensor | None) -> Tensor:
        limit = torch.finfo(self.x.dtype).max
        return self.x if factor is None else (self.x * factor).clamp(-limit, limit)

    def _stretched(self, span: Tensor | float = 1.0) -> tuple[Tensor, Method]:
        method, factor = self._softness(span)
        return self._times(factor), method

    def _weights(self, weigh: Weigh) -> Tensor:
        n, dtype = self.x.shape[1], self.x.dtype
        if self.count is None:
            return weigh(torch.arange(1, n + 1, dtype=dtype, device="cpu"), n).to(dtype)
        return torch.where(self.real, weigh((self.ranks + 1).to(dtype), self.length), 0).to(dtype)

    def _by_item(self, soft: Tensor, hard: Tensor) -> Tensor:
        if self.count is None:
            return soft
        return (torch.where(self.soft, soft, hard) * self.poison).gather(1, self.slots)

    def spread(self, weigh: Weigh) -> Tensor:
        """Each item's share of weights between 0 and 1. Padding gets 0."""
        weights = self._weights(weigh)
        return self._by_item(self._run("spread", *self._stretched(), weights), weights)

    def rank(self) -> Tensor:
        weights = self._weights(lambda ranks, _: ranks)
        stretched = self._stretched(self.x.shape[1] if self.count is None else self.count)
        return self._by_item(self._run("spread", *stretched, weights), weights)

    def top(self, k: int) -> Tensor:
        return self.spread(_among_top(k))

    def log_top(self, k: int) -> Tensor:
        """The log of each item's mass on the top k ranks, without underflow."""
        weights, (x, method) = self._weights(_among_top(k)), self._stretched()
        if isinstance(method, Softmax):  # k rows are all it takes
            logs = method.log_top(x, self._counts(), weights.expand_as(x), k)
        else:
            logs = self._run("log_spread", x, method, weights)
        return self._by_item(logs, weights.log()).clamp(min=LOG_ZERO)

    def sort(self) -> Tensor:
        method, factor = self._softness(self.x.shape[1] if self.count is None else self.count)
        if factor is None:
            values = self._run("sort", self.x, method)
        else:
            factor = 1 / factor if isinstance(method, Projection) else factor  # it divides the ranks by τ
            values = self._run("sort", self._times(factor), method) / factor
        if self.count is None:
            return values
        hard = torch.where(self.real, self.x.scatter(1, self.slots, self.original), 0)
        return values.scatter(1, self.ranks, torch.where(self.soft, values, hard) * self.poison)

    def matrix(self) -> Tensor:
        p = self._run("matrix", *self._stretched())
        if self.count is None:
            return p
        p = torch.where(
            self.soft.unsqueeze(1) & self.soft.unsqueeze(2), p, self.real.to(p.dtype).diag_embed()
        )
        p = (p * self.poison.unsqueeze(2)).gather(2, self.slots.unsqueeze(1).expand_as(p))
        return p.scatter(1, self.ranks.unsqueeze(2).expand_as(p), p)

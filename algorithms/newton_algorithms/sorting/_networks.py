"""Relaxed sorting networks, defined in torch.

Each wire mixes its own input with its partner's. Only the values must go layer by layer to find the gaps.
The shares then follow for all layers at once, and rows of any other numbers are mixed by them. On a GPU the
cost is the number of operations, so both sweeps bring their own first derivative, which needs three a layer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import Linearised, fused, is_eager
from ._distributions import DISTRIBUTIONS, LOG_ZERO, PHI_OFFSET
from ._wiring import partners


def _mix(rows: Tensor, sources: Tensor, shares: Tensor, logs: bool) -> Tensor:
    """Pass rows (B, m, n), or their logs, through `sources` and `shares` (B, layers, 2, n)."""
    batch, m, n = rows.shape
    picks = sources.unsqueeze(2).expand(-1, -1, m, -1, -1).unbind(1)

    def sweep(shares: Tensor) -> Linearised:
        states, terms, factors = [rows.unsqueeze(2)], [], shares.split(1, 1)
        for pick, factor in zip(picks, factors, strict=True):
            pairs = states[-1].expand(batch, m, 2, n).gather(3, pick)
            terms.append(pairs + factor if logs else pairs)
            states.append(terms[-1].logsumexp(2, True) if logs else (pairs * factor).sum(2, True))

        def pull_back(cotangent: Tensor) -> Tensor:
            rates = torch.stack(terms).sub_(torch.stack(states[1:])).exp_() if logs else torch.stack(terms)
            flows = [cotangent.unsqueeze(2)]
            for pick, weight in zip(picks[:0:-1], (rates.unbind() if logs else factors)[:0:-1], strict=True):
                flows.append((flows[-1] * weight).gather(3, pick).sum(2, True))
            return rates.mul_(torch.stack(flows[::-1])).sum(2).transpose(0, 1)

        return states[-1].squeeze(2), pull_back

    return fused(shares, sweep, lambda shares: sweep(shares)[0]) if is_eager(shares) else sweep(shares)[0]


class Network(NamedTuple):
    name: str
    temperature: float
    distribution: str

    def limit(self, dtype: torch.dtype) -> float:
        """Scores are clamped to this size, so that their gaps stay finite when counted in temperatures."""
        return torch.finfo(dtype).max / 16 * min(self.temperature, 1)

    def _arguments(self, gaps: Tensor, scales: Tensor) -> Tensor:
        """Minus the arguments of F for the shares that a wire keeps and takes."""
        if self.distribution == "logistic_phi":
            gaps = gaps * (gaps.abs() + PHI_OFFSET) ** -0.25
        return gaps * scales

    def _sweep(self, x: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sorted values (B, 1, 1, n), and each layer's sources and arguments (B, layers, 2, n)."""
        (batch, n), tail = x.shape, DISTRIBUTIONS[self.distribution].tail
        wires = torch.arange(n, device=x.device)
        partner, too_short = partners(self.name, wires)
        others = torch.where(too_short < count.unsqueeze(2), partner, wires).unsqueeze(2)  # or it rests
        sources = torch.cat([wires.expand_as(others), others], 2)
        scales = (sources - sources.flip(2)).sign().to(x.dtype) / self.temperature
        picks = others.split(1, 1)

        def sweep(x: Tensor) -> Linearised:
            gaps = []
            for pick, scale in zip(picks, scales.split(1, 1), strict=True):
                other = x.gather(3, pick)
                gaps.append(other - x)
                keep, take = tail(self._arguments(gaps[-1], scale)).split(1, 2)
                x = torch.addcmul(x * keep, other, take)

            def pull_back(cotangent: Tensor) -> Tensor:
                with torch.enable_grad():
                    d = torch.cat(gaps, 1).requires_grad_()
                    taken = tail(self._arguments(d, scales[:, :, 1:]))
                follows = torch.autograd.grad(taken, d, d)[0].add_(taken).split(1, 1)
                by_gap, flow = cotangent.split([len(gaps), 1], 1)
                pushes = (by_gap.gather(3, others) - by_gap).split(1, 1)
                for pick, follow, push in zip(picks[::-1], follows[::-1], pushes[::-1], strict=True):
                    flow = flow.lerp(flow.gather(3, pick), follow).add_(push)
                return flow

            return torch.cat([*gaps, x], 1), pull_back

        x = x.clamp(-self.limit(x.dtype), self.limit(x.dtype)).view(batch, 1, 1, n)
        states = fused(x, sweep, lambda x: sweep(x)[0]) if is_eager(x) else sweep(x)[0]
        gaps, values = states.split([len(picks), 1], 1)
        return values, sources, self._arguments(gaps, scales)

    def _layers(self, x: Tensor, count: Tensor, logs: bool) -> tuple[Tensor, Tensor]:
        _, sources, arguments = self._sweep(x, count)
        tail, log_tail = DISTRIBUTIONS[self.distribution]
        if logs and log_tail is not None:
            return sources, log_tail(arguments)
        return sources, tail(arguments).log() if logs else tail(arguments)

    def _times_matrix(self, rows: Tensor, x: Tensor, count: Tensor, logs: bool = False) -> Tensor:
        sources, shares = self._layers(x, count, logs)
        return _mix(rows, sources.flip(1), shares.flip(1), logs)

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        return self._sweep(x, count)[0].reshape(x.shape)

    def matrix(self, x: Tensor, count: Tensor) -> Tensor:
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        return _mix(identity.expand(len(x), -1, -1), *self._layers(x, count, False), False).mT

    def spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        return self._times_matrix(weights.unsqueeze(1), x, count).squeeze(1)

    def log_spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        return self._times_matrix(weights.log().clamp(min=LOG_ZERO).unsqueeze(1), x, count, True).squeeze(1)

    def log_mass(self, x: Tensor, count: Tensor, groups: Tensor) -> Tensor:
        outsiders = groups.unsqueeze(1) != torch.arange(x.shape[1], device=x.device).unsqueeze(1)
        return _mix(outsiders.to(x.dtype) * LOG_ZERO, *self._layers(x, count, True), True)

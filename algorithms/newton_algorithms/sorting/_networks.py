"""Relaxed sorting networks, defined in torch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ._distributions import DISTRIBUTIONS, LOG_ZERO, PHI_OFFSET
from ._wiring import partners


class _Layers(NamedTuple):
    """Each wire's output mixes its own input (0 on axis 2) with its partner's (1). All are (B, 1, 2, n)."""

    sources: tuple[Tensor, ...]
    gaps: list[Tensor]  # in temperatures; F of these are the shares
    shares: list[Tensor]


def _pairs(rows: Tensor, sources: Tensor) -> Tensor:
    rows = rows.expand(-1, -1, 2, -1)
    return rows.gather(3, sources if rows.shape[1] == 1 else sources.expand_as(rows))


def _mix_logs(rows: Tensor, layers: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    rows = rows.unsqueeze(2)
    for sources, log_shares in layers:
        rows = (_pairs(rows, sources) + log_shares).logsumexp(2, keepdim=True)
    return rows.squeeze(2)


class Network(NamedTuple):
    name: str
    temperature: float
    distribution: str

    def _run(self, x: Tensor, count: Tensor) -> tuple[Tensor, _Layers]:
        n, cdf = x.shape[1], DISTRIBUTIONS[self.distribution].cdf
        partner, needs = partners(self.name, n, x.device)
        wires = torch.arange(n, device=x.device)
        moves = (partner - wires) * (needs <= count.unsqueeze(2))  # a resting wire mixes with itself
        moves = moves[:, :, None] * torch.arange(2, device=x.device)[:, None]
        scales = moves.sum(2, keepdim=True).sign().to(x.dtype) / self.temperature
        layers = _Layers((wires + moves).split(1, 1), [], [])
        limit = torch.finfo(x.dtype).max / 4 * min(self.temperature, 1)  # gaps must stay finite
        x = x.clamp(-limit, limit).view(len(x), 1, 1, n)
        for sources, scale in zip(layers.sources, scales.split(1, 1), strict=True):
            pairs = _pairs(x, sources)
            gaps = pairs.flip(2) - pairs
            if self.distribution == "logistic_phi":
                gaps = gaps * (gaps.abs() + PHI_OFFSET) ** -0.25
            layers.gaps.append(gaps * scale)
            layers.shares.append(cdf(layers.gaps[-1]))
            x = (pairs * layers.shares[-1]).sum(2, keepdim=True)
        return x, layers

    def _log_layers(self, x: Tensor, count: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers, log_cdf = self._run(x, count)[1], DISTRIBUTIONS[self.distribution].log_cdf
        logs = log_cdf(torch.cat(layers.gaps, 1)) if log_cdf else torch.cat(layers.shares, 1).log()
        return list(zip(layers.sources, logs.split(1, 1), strict=True))

    def _times_matrix(self, rows: Tensor, x: Tensor, count: Tensor) -> Tensor:
        layers = self._run(x, count)[1]
        rows = rows.unsqueeze(2)
        for sources, shares in zip(layers.sources[::-1], layers.shares[::-1], strict=True):
            rows = (_pairs(rows, sources) * shares).sum(2, keepdim=True)
        return rows.squeeze(2)

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        return self._run(x, count)[0].view_as(x)

    def matrix(self, x: Tensor, count: Tensor) -> Tensor:
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        return self._times_matrix(identity.expand(len(x), -1, -1), x, count)

    def spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        return self._times_matrix(weights.unsqueeze(1), x, count).squeeze(1)

    def log_spread(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        rows = weights.log().clamp(min=LOG_ZERO).unsqueeze(1)
        return _mix_logs(rows, self._log_layers(x, count)[::-1]).squeeze(1)

    def log_mass(self, x: Tensor, count: Tensor, groups: Tensor) -> Tensor:
        outsiders = groups.unsqueeze(1) != torch.arange(x.shape[1], device=x.device).unsqueeze(1)
        return _mix_logs(outsiders.to(x.dtype) * LOG_ZERO, self._log_layers(x, count))

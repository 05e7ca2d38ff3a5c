"""Relaxed sorting networks (Petersen et al., 2021 and 2022).

Each wire mixes its own input with its partner's. Only the values must go layer by layer to find the gaps.
The mixing weights then follow for all layers at once, and mix rows of any other numbers. On a GPU the cost
is the number of operations, so both sweeps bring their own first derivative, which needs three a layer.
"""

from typing import Any

import torch
from torch import Tensor

from newton_losses._core.autograd import Linearised, with_own_gradient

from ._distributions import DISTRIBUTIONS, LOG_ZERO, PHI_OFFSET, log_sum_exp
from ._method import Method
from ._wiring import bitonic_stages, partners


def _mix(rows: Tensor, sources: Tensor, mixing: Tensor, logs: bool) -> Tensor:
    """Pass rows (B, m, 1, n), or their logs, through `sources` and `mixing` (B, layers, 2, n)."""
    picks = sources.unsqueeze(2).expand(-1, -1, rows.shape[1], -1, -1).unbind(1)

    def sweep(mixing: Tensor) -> Linearised:
        states, terms, factors = [rows], [], mixing.split(1, 1)
        for pick, factor in zip(picks, factors, strict=True):
            # Partners take equal parts of each other, so a weight may be applied before the exchange.
            terms.append((states[-1] + factor if logs else states[-1].expand_as(pick)).gather(3, pick))
            states.append(log_sum_exp(terms[-1], 2) if logs else (terms[-1] * factor).sum(2, True))

        def pull_back(cotangent: Tensor) -> Tensor:
            rates, flows = torch.stack(terms, 1), [cotangent.unsqueeze(2)]
            rates = rates.softmax(3) if logs else rates
            weights = rates.unbind(1) if logs else factors
            for pick, weight in zip(picks[:0:-1], weights[:0:-1], strict=True):
                flows.append((flows[-1] * weight).gather(3, pick).sum(2, True))
            return rates.mul_(torch.stack(flows[::-1], 1)).sum(2)

        return states[-1].squeeze(2), pull_back

    return with_own_gradient(mixing, sweep)


class Network(Method):
    def temperature_power(self, operation: str) -> float:
        return 4 / 3 if self.distribution == "logistic_phi" else 1

    def layers(self, n: int) -> int:
        return n if self.name == "odd_even" else bitonic_stages(n) * (bitonic_stages(n) + 1) // 2

    def footprint(self, operation: str, n: int) -> int:
        return self.layers(n) * n * (5 * n if operation in ("matrix", "loss") else 20)

    def limit(self, dtype: torch.dtype) -> float:
        """Scores are clamped to this size, so that their gaps stay finite when counted in temperatures."""
        return torch.finfo(dtype).max / 16 * min(self.temperature, 1)

    def _arguments(self, gaps: Tensor, scales: Tensor) -> Tensor:
        """Minus the arguments of F for the parts that a wire keeps and takes."""
        if self.distribution == "logistic_phi":
            gaps = gaps * (gaps.abs() + PHI_OFFSET) ** -0.25
        return gaps * scales

    def _follows(self, gaps: Tensor, scales: Tensor, taken: Tensor) -> Tensor:
        """The derivative of a wire's output by its partner's input."""
        scaled_gaps = v = self._arguments(gaps, scales)  # each gap times the derivative of v by it
        if self.distribution == "logistic_phi":
            scaled_gaps = v * (0.75 + 0.25 * PHI_OFFSET / (gaps.abs() + PHI_OFFSET))
        return taken.addcdiv(scaled_gaps, DISTRIBUTIONS[self.distribution].inverse_slope(v))

    def _sweep(self, x: Tensor, count: Tensor, sort: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The sorted values, or else each layer's gaps; and its sources and scales (B, layers, 2, n)."""
        (batch, n), limit, tail = x.shape, self.limit(x.dtype), DISTRIBUTIONS[self.distribution].tail
        wires = torch.arange(n, device=x.device)
        partner, too_short = partners(self.name, wires)
        others = torch.where(too_short < count.unsqueeze(2), partner, wires).unsqueeze(2)  # or it rests
        sources = torch.cat([wires.expand_as(others), others], 2)
        scales = (sources - sources.flip(2)).sign().to(x.dtype) / self.temperature
        picks = others.split(1, 1)
        needed = len(picks) if sort else len(picks) - 1  # no gap depends on the last layer

        def sweep(x: Tensor) -> Linearised:
            takes: list[Tensor] = []
            gaps, x = [], x.clamp(-limit, limit).view(batch, 1, 1, n)
            for pick, scale in zip(picks, scales.split(1, 1), strict=True):
                other = x.gather(3, pick)
                gaps.append(other - x)
                if len(takes) < needed:
                    keep, take = tail(self._arguments(gaps[-1], scale)).split(1, 2)
                    x = torch.addcmul(x * keep, other, take)
                    takes.append(take)

            def pull_back(cotangent: Tensor) -> Tensor:
                pushes: Any = () if sort else (cotangent.gather(3, others) - cotangent).split(1, 1)
                flow = cotangent if sort else pushes[-1]
                if needed:
                    mixed = torch.cat(gaps[:needed], 1), scales[:, :needed, 1:], torch.cat(takes, 1)
                    follows = self._follows(*mixed).split(1, 1)
                for layer in reversed(range(needed)):
                    flow = flow.lerp(flow.gather(3, picks[layer]), follows[layer])
                    flow = flow if sort else flow.add_(pushes[layer])
                return flow.reshape(batch, n)

            return x if sort else torch.cat(gaps, 1), pull_back

        return with_own_gradient(x, sweep), sources, scales

    def _mixing(self, x: Tensor, count: Tensor, logs: bool) -> tuple[Tensor, Tensor]:
        gaps, sources, scales = self._sweep(x, count, False)
        arguments, distribution = self._arguments(gaps, scales), DISTRIBUTIONS[self.distribution]
        if logs and distribution.log_tail is not None:
            return sources, distribution.log_tail(arguments)
        mixing = with_own_gradient(arguments, distribution.linearised_tail)
        return sources, mixing.log() if logs else mixing

    def _times_matrix(self, row: Tensor, x: Tensor, count: Tensor, logs: bool) -> Tensor:
        sources, mixing = self._mixing(x, count, logs)
        return _mix(row.reshape(len(x), 1, 1, -1), sources.flip(1), mixing.flip(1), logs).squeeze(1)

    def sort(self, x: Tensor, count: Tensor) -> Tensor:
        return self._sweep(x, count, True)[0].reshape(x.shape)

    def matrix(self, x: Tensor, count: Tensor) -> Tensor:
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device).unsqueeze(1)
        return _mix(identity.expand(len(x), -1, -1, -1), *self._mixing(x, count, False), False).mT

    def expectation(self, x: Tensor, count: Tensor, weights: Tensor) -> Tensor:
        return self._times_matrix(weights, x, count, False)

    def log_top(self, x: Tensor, count: Tensor, weights: Tensor, k: int) -> Tensor:
        return self._times_matrix(weights.log().clamp(min=LOG_ZERO), x, count, True)

    def log_mass(self, x: Tensor, count: Tensor, groups: Tensor) -> Tensor:
        batch, n = x.shape
        outsiders = groups.view(batch, 1, 1, n) != torch.arange(n, device=x.device).view(n, 1, 1)
        return _mix(outsiders.to(x.dtype) * LOG_ZERO, *self._mixing(x, count, True), True)

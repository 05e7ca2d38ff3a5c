"""NeuralSort (Grover et al., 2019) and SoftSort (Prillo and Eisenschlos, 2020).

In both, the logit of the item at sorted position q in row r is, up to a constant, −Σ (1 + growth·k)·gapₖ/τ
over the gaps from r to q, with k counting from 0. SoftSort has growth 0 and NeuralSort 2. Unlike the
published formula this sum has no cancellation, and unlike |·| it leaves tied scores a gradient.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._method import Method, sorting_order

LARGEST_GAP = 1e20


class Softmax(Method):
    @property
    def growth(self) -> float:
        return 2.0 if self.name == "neural_sort" else 0.0

    def _gap_weights(self, x: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """The weights (..., rank, gap) of each gap for the positions above it, and for those below."""
        steps = torch.arange(x.shape[1] - 1, dtype=x.dtype, device=x.device) - ranks.unsqueeze(-1)
        return (1 + self.growth * steps) * (steps >= 0), (1 - self.growth * (steps + 1)) * (steps < 0)

    def logits(self, x: Tensor, count: Tensor, ranks: Tensor) -> Tensor:
        order, real = sorting_order(x, count), torch.arange(1, x.shape[1], device=x.device) < count
        gaps = (x.gather(1, order).diff() * real / self.temperature).clamp(max=LARGEST_GAP).unsqueeze(1)
        up, down = self._gap_weights(x, ranks)
        costs = pad((up * gaps).cumsum(2), (1, 0)) + pad((down * gaps).flip(2).cumsum(2).flip(2), (0, 1))
        return -costs.gather(2, order.argsort(1).unsqueeze(1).expand_as(costs))

    def expectation_hessian(
        self, x: Tensor, count: Tensor, weights: Tensor, slopes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """By gap t, log P[r, q] has the slope rate[r, t]·(P[r, t + 1:].sum() − [q > t]), so products do."""
        positions, order = torch.arange(x.shape[1], device=x.device), sorting_order(x, count)
        p = self.matrix(x.gather(1, order), count)
        real, above = (positions < count).unsqueeze(2), (positions[:, None] > positions[:-1]).to(x.dtype)
        rate = torch.sub(*self._gap_weights(x, positions)) / self.temperature
        beyond, slopes, weights = p @ above, slopes.gather(1, order).unsqueeze(2), weights.unsqueeze(1)
        columns = p.mT  # (position, rank). Each sums to at least 1/n, from its own position's rank
        columns /= columns.sum(2, keepdim=True).masked_fill_(~real, 1)
        offsets = columns * (weights - (columns * weights).sum(2, keepdim=True))
        mean_rate = rate * beyond
        jacobian, drift = ((mix @ mean_rate).sub_((mix @ rate).mul_(above)) for mix in (offsets, columns))
        across = jacobian.mT @ drift.mul_(-slopes)
        del p, columns, jacobian, drift  # each is n × n
        by_log_p = offsets.mul_(slopes).mT
        by_gap = (by_log_p @ above).sub_(beyond.mul_(by_log_p.sum(2, keepdim=True))).mul_(rate)
        upper = ((rate - mean_rate).mT @ by_gap).sub_(by_gap.mT @ mean_rate).triu_()
        del above, rate, mean_rate, beyond, by_gap
        by_gaps = upper + upper.triu(1).mT + across + across.mT
        return pad(by_gaps, (1, 1, 1, 1)).diff(dim=1).diff(dim=2), order

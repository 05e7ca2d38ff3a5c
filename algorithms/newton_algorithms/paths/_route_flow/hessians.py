"""The Hessians of the route loss, which are the covariances of the routes' edges over the temperature."""

import torch
from torch import Tensor

from .._topology import Operands
from .._trips import batch_shape, problem_axes
from .dispatch import flow_operator

_ENTRIES_AT_ONCE = 2**21


class RouteHessians:
    """Σ wᵢHᵢ and its products, for `NewtonLoss`. Sample i is a row of the costs, with all the trips on it.

    Args:
        costs: Prepared and detached.
        share: The weight of each trip in its sample's loss.
        is_acyclic: Otherwise the flow reads a negative cost as zero, and does not curve there.
    """

    def __init__(
        self, costs: Tensor, operands: Operands, temperature: float, share: float, is_acyclic: bool
    ) -> None:
        self._costs, self._operands, self._temperature = costs, operands, temperature
        self._share, self._is_acyclic = share, is_acyclic

    def __call__(self, weights: Tensor) -> Tensor:
        size = self._costs.shape[-problem_axes(self._operands.arcs) :].numel()
        return self.multiply(weights, torch.eye(size, dtype=weights.dtype, device=weights.device))

    def multiply(self, weights: Tensor, vectors: Tensor) -> Tensor:
        chosen = weights.nonzero()[:, 0]
        if not len(chosen) or not len(vectors):
            return torch.zeros_like(vectors)
        costs, ends = self._samples(chosen)
        _, arcs, numbers = self._operands
        curves = None if self._is_acyclic or costs.min() >= 0 else costs >= 0
        costs = costs if curves is None else costs.clamp(min=0)
        trip_weights = -self._share * weights[chosen, None].to(costs)

        def products(vectors: Tensor) -> Tensor:
            # Costs that are expanded over the vectors share one search.
            repeated = costs.expand(len(vectors), *costs.shape)
            own_ends = None if ends is None else ends[None]
            directions = vectors.to(costs).reshape(-1, 1, 1, *costs.shape[2:]).expand_as(repeated)
            directions = directions if curves is None else directions * curves
            scales = trip_weights.expand(batch_shape(repeated, own_ends, arcs))
            found = flow_operator(
                repeated, own_ends, scales, directions[..., None], arcs, numbers, self._temperature
            )
            return (found if curves is None else found * curves).sum((1, 2)).flatten(1)

        parts = vectors.split(max(1, _ENTRIES_AT_ONCE // costs.numel()))
        return torch.cat([products(part) for part in parts]).to(vectors.dtype)

    def _samples(self, chosen: Tensor) -> tuple[Tensor, Tensor | None]:
        """Their costs as (samples, 1, ...), and their ends as (samples, trips of each, ...)."""
        ends, arcs, _ = self._operands
        dims = problem_axes(arcs)
        own, problem = self._costs.shape[:-dims], self._costs.shape[-dims:]
        costs = self._costs.reshape(own.numel(), 1, *problem)[chosen]
        if ends is None:
            return costs, None
        shared_last = sorted(range(len(own)), key=lambda axis: own[axis] == 1)
        ends = ends.expand(*batch_shape(self._costs, ends, arcs), -1).permute(*shared_last, -1)
        return costs, ends.reshape(own.numel(), -1, ends.shape[-1])[chosen.cpu()]

"""Route flow in torch. It tests the kernel, and gives the derivatives that the kernel lacks."""

import numpy as np
import torch
from torch import Tensor

from .._trips import ROW, SOURCE, TARGET, Trips
from .._vjp import vjp


def soft_distances(trips: Trips, ranks: Tensor, costs: Tensor, temperature: float) -> Tensor:
    """V(target) for each trip, from `costs` (rows, costs per problem) and `ranks` (trips, nodes).

    Only arcs from a lower rank to a higher are kept. Each sweep updates every node at once, until the longest
    route has been covered.
    """
    starts, *arrays = trips.topology.entering
    owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    heads, tails, slots = torch.from_numpy(np.stack([owners, *arrays])).to(costs.device)
    rows, sources, targets = torch.from_numpy(trips.table[:, (ROW, SOURCE, TARGET)].T).to(costs.device)
    arc_costs, at_source = (
        costs[rows][:, slots],
        sources[:, None] == torch.arange(len(starts) - 1).to(sources),
    )
    kept = (ranks[:, tails] < ranks[:, heads]) & arc_costs.isfinite()
    zeros = torch.zeros_like(at_source, dtype=costs.dtype)

    def sum_by_head(x: Tensor) -> Tensor:
        return zeros.index_add(1, heads, x.to(zeros.dtype))

    value, reached, frontier = zeros, at_source, at_source
    while (frontier := sum_by_head(kept & frontier[:, tails]) > 0).any():
        usable, reached = kept & reached[:, tails], reached | frontier
        offer = value[:, tails] + arc_costs.where(usable, 0)
        least = zeros.scatter_reduce(
            1, heads.expand_as(offer), offer.detach().where(usable, torch.inf), "amin", include_self=False
        ).nan_to_num(posinf=0.0)
        total = sum_by_head(((least[:, heads] - offer).where(usable, 0) / temperature).exp() * usable)
        value = least - temperature * total.where(total > 0, 1).log()
    distances = value.gather(1, targets[:, None])[:, 0]
    return distances + costs[rows, sources] if trips.topology.is_grid else distances


def derivatives(
    trips: Trips, ranks: Tensor, temperature: float, costs: Tensor, weights: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Each trip's V, and the gradient of Σ wᵢVᵢ, both differentiated along each of `directions[..., k]`."""
    if not directions.shape[-1]:
        (values,), (gradient,) = vjp(
            lambda c: (soft_distances(trips, ranks, c, temperature),), [costs], (weights,)
        )
        return values, gradient

    def lower(costs: Tensor, weights: Tensor) -> tuple[Tensor]:
        return derivatives(trips, ranks, temperature, costs, weights, directions[..., :-1])[1:]

    gradient, values = vjp(lower, [costs, weights], (directions[..., -1],))[1]
    return values, gradient

"""One operator for the soft distance V and all its derivatives by the costs.

Without weights it gives each trip's V. With them it gives the gradient of Σ wᵢVᵢ, which is a weighted sum of
flows, shaped like the costs. Either is differentiated further along each of `directions[..., k]`.
"""

import math

from torch import Tensor

from newton_losses._core.operators import define_operator

from ..._backends import kernels
from .._topology import Operands
from .._trips import batch_shape, plan_trips, problem_axes
from . import definition

_KERNEL_DIRECTIONS = 2


def evaluate(
    costs: Tensor, operands: Operands, weights: Tensor | None, directions: Tensor | None, temperature: float
) -> tuple[Tensor, Tensor | None]:
    """Both results. Ordering the nodes is work for the host, so the kernel serves every device."""
    trips = plan_trips(costs, *operands)
    shape = math.prod(costs.shape[: -problem_axes(operands.arcs)]), trips.costs.shape[1]
    count = 0 if directions is None else directions.shape[-1]
    along = costs.new_empty(*shape, 0) if directions is None else directions.reshape(*shape, count)
    flat_weights = None if weights is None else weights.reshape(len(trips.table))
    backend = kernels("paths", "cpu")
    first = along if count <= _KERNEL_DIRECTIONS else along[..., :_KERNEL_DIRECTIONS]
    values, gradient = backend["route_flow"](trips, temperature, flat_weights, first)
    if len(values) and (blocked := values.numpy() == math.inf).any():
        raise trips.unreachable(int(blocked.argmax()))
    if count > _KERNEL_DIRECTIONS:
        ranks = backend["node_ranks"](trips).to(costs.device)
        flat_weights = costs.new_ones(len(values)) if flat_weights is None else flat_weights
        values, gradient = definition.derivatives(
            trips, ranks, temperature, costs.reshape(shape), flat_weights, along
        )
    return values.to(costs).view(trips.batch), None if weights is None else gradient.to(costs).view_as(costs)


def _run(
    costs: Tensor,
    ends: Tensor | None,
    weights: Tensor | None,
    directions: Tensor | None,
    arcs: Tensor | None,
    numbers: list[int],
    temperature: float,
) -> Tensor:
    values, gradient = evaluate(costs, Operands(ends, arcs, numbers), weights, directions, temperature)
    return values if gradient is None else gradient


def _fake(
    costs: Tensor, ends: Tensor | None, weights: Tensor | None, _: object, arcs: Tensor | None, *__: object
) -> Tensor:
    return costs.new_empty(batch_shape(costs, ends, arcs) if weights is None else costs.shape)


flow_operator = define_operator("route_flow", _run, _fake, batched=4)

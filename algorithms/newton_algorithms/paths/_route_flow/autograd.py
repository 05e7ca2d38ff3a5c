"""Route flow's derivatives. V's are symmetric, so each is the operator with one more direction."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from newton_losses._core.autograd import Function, fused
from newton_losses._core.torch_private import is_concrete

from .._costs import result_shape
from .._topology import Operands
from .._trips import batch_shape, problem_axes
from .dispatch import evaluate, flow_operator


@dataclass(frozen=True)
class Settings:
    """The operator's last arguments, boxed so that `torch.func` leaves them alone."""

    arcs: Tensor | None
    numbers: list[int]
    temperature: float


def route_flow(costs: Tensor, operands: Operands, temperature: float) -> Tensor:
    """Each trip's own flow."""
    ends, arcs, numbers = operands
    costs = costs if ends is None else costs.expand(result_shape(costs, ends, arcs))
    ones = torch.ones(batch_shape(costs, ends, arcs), dtype=costs.dtype, device=costs.device)

    def definition(costs: Tensor) -> Tensor:
        return _derivative(costs, ends, ones, None, Settings(arcs, numbers, temperature))

    if not is_concrete(costs):
        return definition(costs)
    fixed = costs.detach()

    def flows(directions: Tensor | None) -> Tensor:
        found = evaluate(fixed, operands, ones, directions, temperature)[1]
        assert found is not None
        return found.detach()  # autograd lets no one change a view that a function returned

    return fused(costs, (flows(None), lambda cotangent: flows(cotangent.unsqueeze(-1))), definition)


def soft_distance(costs: Tensor, operands: Operands, temperature: float) -> Tensor:
    """Each trip's V. Trips that share costs add their flows into one gradient."""
    ends, arcs, numbers = operands
    settings = Settings(arcs, numbers, temperature)

    def definition(costs: Tensor) -> Tensor:
        return _derivative(costs, ends, None, None, settings)

    if not (is_concrete(costs) and costs.requires_grad and torch.is_grad_enabled() and costs.numel()):
        return definition(costs)
    fixed, dims = costs.detach(), problem_axes(arcs)
    ones = fixed.new_ones(batch_shape(costs, ends, arcs))
    values, flows = evaluate(fixed, operands, ones, None, temperature)

    def pull_back(weights: Tensor) -> Tensor:
        """The flows at hand serve if the trips that share costs weigh alike, as under a mean or a sum."""
        assert flows is not None
        first = weights[tuple(slice(size) for size in costs.shape[:-dims])]
        if first.shape == weights.shape or (weights.numel() and (weights == first).all()):
            return first[(..., *[None] * dims)] * flows
        return flow_operator(fixed, ends, weights, None, arcs, numbers, temperature)

    return fused(costs, (values, pull_back), definition)


def _derivative(*arguments: Any) -> Tensor:
    return (_Derivative if torch.compiler.is_compiling() else _ForwardModeDerivative).apply(*arguments)


def _stacked(directions: list[Tensor]) -> Tensor | None:
    return torch.stack(directions, -1) if directions else None


class _Derivative(Function):
    saves = ("costs", "ends", "weights", "directions")

    @staticmethod
    def forward(
        costs: Tensor,
        ends: Tensor | None,
        weights: Tensor | None,
        directions: Tensor | None,
        settings: Settings,
    ) -> Tensor:
        return flow_operator(
            costs, ends, weights, directions, settings.arcs, settings.numbers, settings.temperature
        )

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * 5
        costs, ends, weights, directions = ctx.saved_tensors
        apply: Any = _Derivative.forward if torch.compiler.is_compiling() else _derivative
        own = [] if directions is None else list(directions.unbind(-1))
        # The cotangent of the values weights the trips. That of a gradient is one more direction.
        weights, added = (cotangent, []) if weights is None else (weights, [cotangent])

        def along(weights: Tensor | None, directions: list[Tensor]) -> Tensor:
            return apply(costs, ends, weights, _stacked(directions + added), ctx.options)

        needs_costs, _, needs_weights, needs_directions, _ = ctx.needs_input_grad
        others = [own[:k] + own[k + 1 :] for k in range(len(own))]
        return (
            along(weights, own) if needs_costs else None,
            None,
            along(None, own) if needs_weights else None,
            _stacked([along(weights, rest) for rest in others]) if needs_directions else None,
            None,
        )


class _ForwardModeDerivative(_Derivative):
    """Apart from `_Derivative`, because the compiler refuses a function that has a `jvp`."""

    materialize_grads = False

    @staticmethod
    def jvp(
        ctx: Any,
        of_costs: Tensor | None,
        _: None,
        of_weights: Tensor | None,
        of_directions: Tensor | None,
        __: None,
    ) -> Tensor:
        costs, ends, weights, directions = ctx.saved_tensors
        own = [] if directions is None else list(directions.unbind(-1))
        terms = [] if of_costs is None else [(weights, [*own, of_costs])]
        if of_weights is not None:
            terms.append((of_weights, own))
        if of_directions is not None:
            terms += [(weights, [*own[:k], of_directions[..., k], *own[k + 1 :]]) for k in range(len(own))]
        first, *rest = (_derivative(costs, ends, w, _stacked(along), ctx.options) for w, along in terms)
        return sum(rest, first)

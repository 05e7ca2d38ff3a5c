"""The negative log-likelihood of observed routes."""

from typing import Literal

import torch
from torch import Tensor, nn

from newton_losses._core.arguments import REDUCTIONS, check_choice, check_count, reduce
from newton_losses._core.bounds import clamp_beyond
from newton_losses._core.torch_private import is_concrete

from ..smoothing._declaration import check_wrapper_dims
from ..smoothing._solutions import as_label, check_excess, finite, inner, total
from ._costs import check_graph, prepare, result_shape
from ._graph import Graph
from ._grid import Grid
from ._relaxed import check_temperature
from ._route_flow.autograd import soft_distance
from ._route_flow.hessians import RouteHessians


class RouteLoss(nn.Module):
    """How much more an observed route y costs than the soft minimum over routes (Dial, 1971).

    With V = −τ log Σ exp(−cost of a route / τ), over the routes of `soft_shortest_path`:

        loss = ⟨costs, y⟩ − V ≥ 0        gradient = y − flow        Hessian = covariance of the routes / τ

    Where y is one of those routes, the loss is τ times its negative log-likelihood. It draws no samples.
    Where the graph has a cycle, V reads a negative cost as zero, and the loss adds its size unless y uses it.

    Called as `loss(costs, routes, graph=None)`. The costs broadcast against the graph's ends. `routes` holds
    a mask for each problem, and may be sparse. Shared costs then need no memory of size trips × edges.

    Args:
        temperature: τ, in units of cost.
        dims: 1 for a `Graph` and 2 for a `Grid`. Only `NewtonLoss` needs it, to take the Hessians directly
            and to find the batch axes. Without it the first axis is the batch.
        reduction: "mean" or "sum" over problems, or "none".

    Examples:
        Each of two equally cheap routes has probability ½.

        >>> graph = Graph([("a", "b"), ("b", "c"), ("a", "c")], "a", "c")
        >>> costs = torch.tensor([1.0, 1.0, 2.0], requires_grad=True)
        >>> loss = RouteLoss(temperature=1.0)(costs, graph.mask("abc"), graph)
        >>> loss.backward()
        >>> round(loss.item(), 4), costs.grad
        (0.6931, tensor([ 0.5000,  0.5000, -0.5000]))
    """

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        dims: int | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        check_temperature(temperature)
        check_choice("reduction", reduction, REDUCTIONS)
        if dims is not None:
            check_count("dims", dims)
        self.temperature, self.output_dims, self.reduction = temperature, dims, reduction

    def forward(self, costs: Tensor, routes: Tensor, graph: Graph | Grid | None = None) -> Tensor:
        losses, dtype = self._losses(costs, routes, check_graph(graph))
        return reduce(losses, self.reduction).to(dtype)

    def derivatives(
        self, costs: Tensor, routes: Tensor, graph: Graph | Grid | None = None
    ) -> tuple[Tensor, Tensor, RouteHessians] | None:
        """The loss and gradient of each row of the costs, and their Hessians, for `NewtonLoss`."""
        graph = check_graph(graph)
        check_wrapper_dims(self.output_dims, graph.dims)
        prepared, dtype, operands = prepare(costs, graph)
        is_shared = costs.shape != result_shape(prepared, *operands[:2])
        if getattr(routes, "requires_grad", False) or (is_shared and self.reduction == "none"):
            return None
        with torch.enable_grad():
            leaf = prepared.detach().requires_grad_()
            losses = self._losses(leaf, routes, graph)[0]
            (gradient,) = torch.autograd.grad(losses, leaf, torch.ones_like(losses))
        rows = costs.shape[: -graph.dims]
        share = rows.numel() / losses.numel() if self.reduction == "mean" and losses.numel() else 1.0
        losses = losses.detach().sum_to_size(prepared.shape[: -graph.dims]).reshape(rows) * share
        temperature = check_temperature(self.temperature)
        hessians = RouteHessians(leaf.detach(), operands, temperature, share, graph.is_acyclic)
        return losses.to(dtype), (gradient * share).view(costs.shape), hessians

    def _losses(self, costs: Tensor, routes: Tensor, graph: Graph | Grid) -> tuple[Tensor, torch.dtype]:
        costs, dtype, operands = prepare(costs, graph)
        routes = as_label("routes", routes, result_shape(costs, *operands[:2]), costs)
        if _is_ordinary(costs):  # the usual case needs none of the guards, nor their gradients
            observed, solvable = inner(costs, routes, graph.dims), costs
        elif graph.is_acyclic:
            observed, solvable = inner(finite(costs), routes, graph.dims), costs
        else:
            observed = inner(finite(costs), routes, graph.dims) + total((-costs).relu(), graph.dims)
            solvable = clamp_beyond(costs, 0)
        losses = observed - soft_distance(solvable, operands, check_temperature(self.temperature))
        check_excess(
            losses,
            lambda: inner(finite(costs).abs(), routes, graph.dims),
            "routes{} costs less than the shortest path, so it is no route between that problem's ends",
        )
        return losses, dtype

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


def _is_ordinary(costs: Tensor) -> bool:
    """Whether the costs are known to be finite and at least zero."""
    if not is_concrete(costs) or not costs.numel():
        return False
    least, most = costs.detach().aminmax()
    return least.item() >= 0 and most.item() < torch.inf

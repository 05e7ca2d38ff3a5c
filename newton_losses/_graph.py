"""What a loss's autograd graph says about it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction


class LossGraph(NamedTuple):
    """`has_parameters` counts any tensor but `y` that needs a gradient. Custom nodes are Python's."""

    uses_y: bool
    has_parameters: bool
    custom_nodes: list[Any]


def inspect_graph(value: Tensor, y: Tensor) -> LossGraph:
    """Walk back from `value` to its leaves, of which `y` should be one."""
    uses_y = has_parameters = False
    custom_nodes = []
    pending: list[Any] = [value.grad_fn] if value.grad_fn is not None else []
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        edges = node.next_functions
        if not edges:
            if getattr(node, "variable", None) is y:
                uses_y = True
            else:
                has_parameters = True
        elif isinstance(node, BackwardCFunction):
            custom_nodes.append(node)
        for parent, _ in edges:
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return LossGraph(uses_y, has_parameters, custom_nodes)

"""Differentiates a definition from inside an operator or a backward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from newton_losses._core.torch_private import is_eager

Tensors = tuple[Tensor, ...]


def vjp(
    function: Callable[..., Tensors], inputs: Sequence[Tensor], cotangents: Tensors
) -> tuple[Tensors, Tensors]:
    """The function's results, and the inputs' gradients under cotangents for the first of them.

    `torch.func.vjp` refuses to run under hooks on saved tensors, such as `save_on_cpu`, so it serves only
    where another transform is at work.
    """
    count = len(cotangents)
    if not all(map(is_eager, (*inputs, *cotangents))):

        def with_results(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            results = function(*inputs)
            return results[:count], results

        _, pull_back, results = torch.func.vjp(with_results, *inputs, has_aux=True)  # type: ignore[misc]
        return results, pull_back(cotangents)

    again = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *cotangents))
    # Autograd is switched off inside an operator, and leaving inference mode switches it on.
    with torch.inference_mode(False), torch.enable_grad():
        copies = [(x if again else x.detach()).clone().requires_grad_() for x in inputs]
        results = function(*copies)
        pairs = [(y, g) for y, g in zip(results, cotangents, strict=False) if y.requires_grad]
        gradients = tuple(map(torch.zeros_like, copies))
        if pairs:
            outputs, seeds = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(
                outputs, copies, seeds, create_graph=again, materialize_grads=True
            )
    return (results if again else tuple(y.detach() for y in results)), gradients

"""The gradient and Hessian of a loss that the wrapper knows nothing about."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._graph import LossGraph

# Hessian-vector products are batched up to this many elements of y in all, which bounds their memory.
_BATCHED_ELEMENTS = 2**16

_chance = random.Random()


class NotTwiceDifferentiableError(RuntimeError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            f'curvature="hessian" needs a loss that is twice differentiable, but {cause}. '
            'Use curvature="fisher", which needs only the gradient.'
        )


def differentiate(value: Tensor, y: Tensor, seed: Tensor, graph: LossGraph, *, twice: bool) -> Tensor:
    """The gradient of `seed · value`, leaving the graph whole. With `twice` it is itself differentiable."""
    if not twice:
        return torch.autograd.grad(value, y, seed, retain_graph=True)[0]
    # A backward written in Python may leave autograd, which would silently drop its part of the Hessian.
    # Every true backward depends on the seed, so one that does not gives itself away.
    seed = seed.detach().requires_grad_(bool(graph.custom_nodes))
    hooks = [node.register_hook(partial(_check_backward, node.name())) for node in graph.custom_nodes]
    try:
        with torch.enable_grad():
            return torch.autograd.grad(value, y, seed, create_graph=True)[0]
    finally:
        for hook in hooks:
            hook.remove()


def _check_backward(name: str, results: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
    given = [result for result in results if result is not None]
    if given and any(tensor is not None and tensor.requires_grad for tensor in incoming):
        nodes = [result.grad_fn.name() for result in given if result.grad_fn is not None]
        if not any(result.requires_grad for result in given) or "torch::autograd::Error" in nodes:
            raise NotTwiceDifferentiableError(f"{name} can be differentiated only once")


class AutogradHessian:
    """Σ wᵢHᵢ and its products, from a differentiable `gradient` that is 1/`scale` times the rows gᵢ.

    One backward pass with the same vector in every row gives Hᵢv for all i at once, provided that each
    row's gradient depends on that row alone. That is checked, for every pair of rows when `thorough` and
    otherwise for a random half of the pairs.
    """

    def __init__(
        self,
        gradient: Tensor,
        y: Tensor,
        graph: LossGraph,
        *,
        scale: float | Tensor,
        shape: tuple[int, int],
        mask: Tensor | None,
        thorough: bool,
    ) -> None:
        self._gradient, self._y, self._graph, self._scale = gradient, y, graph, scale
        self._count, self._size = shape
        self._mask = None if mask is None else mask.reshape(shape)
        self._dtype = torch.promote_types(y.dtype, torch.float32)
        self._batched = True
        bits = list(range(max(self._count - 1, 0).bit_length()))
        self._unchecked_bits = bits if thorough or not bits else [_chance.choice(bits)]

    def __call__(self, weights: Tensor) -> Tensor:
        return self.multiply(weights, torch.eye(self._size, dtype=self._y.dtype, device=self._y.device))

    def multiply(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """Each row of `vectors` times Σ wᵢHᵢ."""
        weights = weights.to(self._dtype)
        products = torch.zeros_like(vectors, dtype=self._dtype)
        if self._count and self._gradient.requires_grad:
            for rows, images in self._images(vectors.to(self._y.dtype)):
                products[rows] = weights @ images.to(self._dtype).nan_to_num(0.0, 0.0, 0.0)
        return products.double() * self._scale

    def _images(self, vectors: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Hᵢv for each row i and each vector v, some vectors at a time."""
        chunk = max(1, _BATCHED_ELEMENTS // self._y.numel())
        for start in range(0, len(vectors), chunk):
            tangents = vectors[start : start + chunk].unsqueeze(1).expand(-1, self._count, -1)
            wanted = len(tangents)
            probes = self._probes()
            images = self._backward(tangents if probes is None else torch.cat([tangents, probes]))
            if probes is not None:
                _refuse_coupling(probes, images[wanted:])
            yield slice(start, start + wanted), images[:wanted]

    def _probes(self) -> Tensor | None:
        """Random tangents, each zero in the rows whose index has a certain bit."""
        if not self._unchecked_bits:
            return None
        bits, self._unchecked_bits = torch.tensor(self._unchecked_bits), []
        generator = torch.Generator().manual_seed(0)
        noise = 1 + torch.rand(self._count, self._size, generator=generator)
        moved = (torch.arange(self._count) >> bits.unsqueeze(1)) & 1
        return (moved.unsqueeze(2) * noise).to(self._y)

    def _backward(self, tangents: Tensor) -> Tensor:
        if self._mask is not None:
            tangents = tangents * self._mask
        shaped = tangents.reshape(len(tangents), *self._y.shape)
        images = None
        if self._batched and len(tangents) > 1 and self._y.numel() < _BATCHED_ELEMENTS:
            try:
                images = self._product(shaped, batched=True)
            except RuntimeError:  # some backward passes cannot be vectorised
                self._batched = False
        if images is None:
            try:
                each = [self._product(tangent, batched=False) for tangent in shaped]
            except (NotTwiceDifferentiableError, torch.OutOfMemoryError):
                raise
            except RuntimeError as error:
                raise NotTwiceDifferentiableError(f"its second derivative failed ({error})") from error
            images = each[0] if len(each) == 1 else torch.stack(each)
        images = images.reshape(tangents.shape)
        return images if self._mask is None else torch.where(self._mask, images, 0)

    def _product(self, tangent: Tensor, *, batched: bool) -> Tensor:
        (image,) = torch.autograd.grad(
            self._gradient, self._y, tangent, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
        if image is None and self._graph.custom_nodes:
            name = self._graph.custom_nodes[0].name()
            raise NotTwiceDifferentiableError(f"{name} treats its gradient as a constant")
        return torch.zeros_like(tangent) if image is None else image


def _refuse_coupling(probes: Tensor, images: Tensor) -> None:
    """A row that was not moved has an image of exactly zero, unless it depends on other rows."""
    if not images.is_meta and ((probes == 0) & (images.abs() > 0)).any():
        raise ValueError(
            "the loss couples samples, as contrastive losses and batch statistics do, so it has no Hessian "
            'per sample. Use curvature="fisher", or batch_dims=0 to treat the whole batch as one sample.'
        )

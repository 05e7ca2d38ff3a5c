"""The gradient and Hessian of a loss that the wrapper knows nothing about."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._core.precision import cast_like, product, to_float64, without_autocast
from ._core.torch_private import quiet_vmap
from ._graph import LossGraph
from ._scalars import is_finite, read

# Hessian-vector products are batched up to this many elements of y in all, which bounds their memory.
_BATCHED_ELEMENTS = 2**18

# Rows whose products disagree by more than this fraction are tested for coupling exactly.
_SUSPICIOUS = 1e-4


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


class AutogradHessians:
    """`Hessians` from a differentiable `gradient` that is 1/`scale` times the rows gᵢ.

    One backward pass with the same vector in every row gives Hᵢv for all i at once, provided that each
    row's gradient depends on that row alone. The first products check that.
    """

    matrix_free = True

    def __init__(
        self,
        gradient: Tensor,
        y: Tensor,
        graph: LossGraph,
        *,
        scale: float | Tensor,
        shape: tuple[int, int],
    ) -> None:
        self._gradient, self._y, self._graph, self._scale = gradient, y, graph, scale
        self._count, self._size = shape
        self._dtype = torch.promote_types(y.dtype, torch.float32)
        self._batched = True
        self._checked = self._count < 2

    def sums(self, weights: Tensor) -> Tensor:
        return self.products(weights, torch.eye(self._size, dtype=self._y.dtype, device=self._y.device))

    def products(self, weights: Tensor, vectors: Tensor) -> Tensor:
        weights = weights.to(self._dtype).to(self._y.device)
        products = weights.new_zeros(len(weights), *vectors.shape)
        if self._count and self._gradient.requires_grad:
            for rows, images in self._images(cast_like(vectors, self._y)):
                with without_autocast(images):
                    total = product(weights, images.to(self._dtype))
                    if is_finite(read(total.sum())) is not True:  # leave out the samples at a kink
                        total = product(weights, images.to(self._dtype).nan_to_num(0.0, 0.0, 0.0))
                products[:, rows] = total.transpose(0, 1)
        return to_float64(products).mul_(self._scale)

    def _images(self, vectors: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Hᵢv for each row i and each vector v, some vectors at a time."""
        chunk = max(1, _BATCHED_ELEMENTS // self._y.numel())
        for start in range(0, len(vectors), chunk):
            tangents = vectors[start : start + chunk].unsqueeze(1).expand(-1, self._count, -1)
            images = self._backward(tangents)
            if not self._checked and not images.is_meta:
                self._checked = True
                self._check_coupling(vectors[0], images[0])
            yield slice(start, start + len(tangents)), images

    def _check_coupling(self, probe: Tensor, image: Tensor) -> None:
        """Scaling each row of a tangent must scale that row's image alike."""
        generator = torch.Generator().manual_seed(0)
        factors = 1 + torch.rand(self._count, 1, generator=generator, device="cpu").to(probe)
        if not probe.all():  # it would miss the outputs that it leaves still
            probe = 1 + torch.rand(self._size, generator=generator, device="cpu").to(probe)
            image = self._backward(probe.expand(1, self._count, -1))[0]
        errors = self._backward((factors * probe).unsqueeze(0))[0].addcmul(factors, image, value=-1)
        error, size = errors.abs_().amax(1), image.abs().amax(1)
        if (error > _SUSPICIOUS * size).any():
            self._refuse_coupling(probe)

    def _refuse_coupling(self, probe: Tensor) -> None:
        """Free of rounding: a row left still has an image of exactly zero, unless it depends on another.

        Any two indices differ in some bit, so moving the rows that have each bit covers every pair.
        """
        indices = torch.arange(self._count, device=probe.device)
        for bit in range((self._count - 1).bit_length()):
            moved = (indices >> bit & 1).bool()
            if (self._backward((probe * moved.unsqueeze(1)).unsqueeze(0))[0, ~moved].abs() > 0).any():
                raise ValueError(
                    "the loss couples samples, as contrastive losses and batch statistics do, so it has no "
                    'Hessian per sample. Use curvature="fisher", or batch_dims=0 to make the batch one '
                    "sample."
                )

    def _backward(self, tangents: Tensor) -> Tensor:
        shaped = tangents.reshape(len(tangents), *self._y.shape)
        images = None
        if self._batched and len(tangents) > 1 and self._y.numel() < _BATCHED_ELEMENTS:
            try:
                images = self._vectorised(shaped)
            except RuntimeError:  # some backward passes cannot be vectorised
                self._batched = False
        if images is None:
            try:
                each = [self._product(tangent) for tangent in shaped]
            except (NotTwiceDifferentiableError, torch.OutOfMemoryError):
                raise
            except RuntimeError as error:
                raise NotTwiceDifferentiableError(f"its second derivative failed ({error})") from error
            images = each[0].unsqueeze(0) if len(each) == 1 else torch.stack(each)
        return images.reshape(tangents.shape)

    def _vectorised(self, tangents: Tensor) -> Tensor:
        if self._graph.custom_nodes:  # `vmap` refuses most of them; autograd's own, slower batching does not
            return self._product(tangents, batched=True)
        return quiet_vmap(self._product, tangents)

    def _product(self, tangent: Tensor, *, batched: bool = False) -> Tensor:
        (image,) = torch.autograd.grad(
            self._gradient, self._y, tangent, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
        if image is None and self._graph.custom_nodes:
            name = self._graph.custom_nodes[0].name()
            raise NotTwiceDifferentiableError(f"{name} treats its gradient as a constant")
        return torch.zeros_like(tangent) if image is None else image

"""Arithmetic on dense or sparse solutions, several of which may share one row of costs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from newton_losses._core.arguments import check_real
from newton_losses._core.torch_private import is_concrete

# Of a solution's cost. It allows for rounding, for labels in half precision, and for a MIP solver's gap.
_TOLERANCE = 1e-3


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def finite(costs: Tensor) -> Tensor:
    """A finite wall keeps ∞ × 0 away."""
    largest = torch.finfo(costs.dtype).max
    return costs.clamp(-largest, largest)


def total(x: Tensor, dims: int) -> Tensor:
    """The sum over each problem."""
    return x.sum(tuple(range(-dims, 0))) if dims else x


def by_entry(weights: Tensor, dims: int) -> Tensor:
    """A number for each problem, or one for all, with the axes to multiply the problems' entries."""
    return weights[(..., *[None] * dims)] if weights.dim() else weights


def sample_mean(samples: Tensor) -> Tensor:
    return samples[0] if samples.shape[0] == 1 else samples.mean(0)


def aligned(samples: Tensor, axes: int) -> Tensor:
    """(samples, ...) with axes of size 1 after the first, so that it has `axes` in all."""
    missing = axes - samples.dim()
    return samples[(slice(None), *[None] * missing)] if missing > 0 else samples


def as_label(name: str, label: Tensor, shape: tuple[int, ...], costs: Tensor) -> Tensor:
    """True solutions of `shape` in the costs' dtype: sparse where they share costs, and otherwise dense."""
    check_real(name, label)
    if label.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(label.shape)}")
    is_dense = label.layout == torch.strided
    if label.numel() <= costs.numel():
        label = label if is_dense else label.to_dense()
    elif not is_dense or (is_concrete(label) and not label.requires_grad):
        label = label.to_dense() if not is_dense and label.dense_dim() else label
        label = (label if label.is_sparse else label.to_sparse_coo()).coalesce()
    return label if label.dtype == costs.dtype and label.device == costs.device else label.to(costs)


def inner(x: Tensor, solutions: Tensor, dims: int) -> Tensor:
    """⟨x, solution⟩ for each problem. `x` has at least the solutions' axes, and broadcasts against them."""
    if not solutions.is_sparse:
        return total(x * solutions, dims)
    solutions = solutions.coalesce()
    indices, batch = solutions.indices(), solutions.shape[: solutions.dim() - dims]
    leading, own = x.shape[: -solutions.dim()], x.shape[-solutions.dim() :]
    terms = x.reshape(*leading, own.numel()).index_select(-1, _flat(indices, own)) * solutions.values()
    sums = terms.new_zeros(*leading, batch.numel()).index_add(-1, _flat(indices, batch), terms)
    return sums.view((*leading, *batch))


def _flat(indices: Tensor, shape: torch.Size) -> Tensor:
    """The places, in a flattened tensor of `shape`, of the first indices. An axis of size 1 broadcasts."""
    places = indices.new_zeros(indices.shape[1])
    for axis, size in enumerate(shape):
        if size > 1:
            places.add_(indices[axis], alpha=math.prod(shape[axis + 1 :]))
    return places


def check_excess(excess: Tensor, sizes: Callable[[], Tensor], message: str) -> None:
    """Raise where a solution beats the optimum by more than a small part of its cost's size."""
    if not is_concrete(excess) or not excess.numel() or not excess.min().item() < 0:
        return
    with torch.no_grad():
        wrong = (excess < -_TOLERANCE * sizes()).nonzero()
    if len(wrong):
        raise ValueError(message.format(wrong[0].tolist() or ""))

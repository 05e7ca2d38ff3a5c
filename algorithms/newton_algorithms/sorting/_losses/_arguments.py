"""Checks a loss's arguments, and brings them into one form."""

import math

import torch
from torch import Tensor

from newton_losses._core.arguments import check_real, check_shape
from newton_losses._core.torch_private import is_concrete

from ..._backends import kernels
from .._padding import Lists, check_mask, masked


def is_readable(x: Tensor) -> bool:
    """Whether a look at the numbers of `x` is possible, and stalls no device."""
    return x.is_cpu and is_concrete(x)


def require_nonnegative(x: Tensor, message: str) -> Tensor:
    """Raise for a negative entry, or make it NaN where it cannot be seen."""
    if not is_readable(x):
        return x.masked_fill(x < 0, math.nan)
    if (x < 0).any():
        raise ValueError(message)
    return x


def _check_list_axis(scores: Tensor, labels: Tensor, mask: Tensor | None) -> None:
    if scores.ndim == 0:
        raise ValueError("scores must have an axis for the list; got a scalar")
    # A padded batch may happen to hold only lists of one item. It comes with a mask of its own shape.
    if (
        scores.ndim > 1
        and scores.shape[-1] == 1
        and not getattr(mask, "shape", None) == labels.shape == scores.shape
    ):
        raise ValueError(
            f"scores of shape {tuple(scores.shape)} are lists of one item, which have no order to learn. The "
            "list is the last axis: use scores.squeeze(-1), or scores.view(lists, items)"
        )


def _flags(classes: Tensor, scores: Tensor, ignore_index: int) -> tuple[Tensor, Tensor | None]:
    """Each list's flags for its class index, and which lists are kept (..., 1) unless all are."""
    if classes.is_floating_point() or classes.dtype == torch.bool:
        raise TypeError(
            f"labels of shape {tuple(classes.shape)} are class indices, which must be integers; got "
            f"{classes.dtype}. Labels for each item have the scores' shape, {tuple(scores.shape)}"
        )
    if is_readable(classes):
        flags = kernels("sorting", "cpu")["flags"](classes, scores.shape, ignore_index)
        if flags is not None:
            return flags, None
    n, indices = scores.shape[-1], classes.unsqueeze(-1).long()
    flags, kept = torch.arange(n, device=classes.device) == indices, indices != ignore_index
    known = flags.any(-1, keepdim=True)
    if not is_readable(classes):
        return torch.where(known, flags, math.nan), kept
    if (unknown := kept & ~known).any():
        raise ValueError(
            f"class indices must be from 0 to {n - 1}; got {indices[unknown][0].item()}. "
            f"To skip a list, give it the ignore_index, which is {ignore_index}"
        )
    return flags, None if kept.all() else kept


def read_lists(scores: Tensor, labels: Tensor, mask: Tensor | None, ignore_index: int) -> Lists:
    """The arguments with one batch axis, and a label for each item. An ignored list is all padding."""
    check_real("labels", labels)
    _check_list_axis(scores, labels, mask)
    mask = check_mask(mask, scores)
    if labels.shape == scores.shape[:-1]:
        labels, kept = _flags(labels, scores, ignore_index)
        mask = mask if kept is None else kept.expand_as(scores) if mask is None else mask & kept
    check_shape("labels", labels, scores.shape)
    if scores.ndim == 2:
        return scores, labels, mask
    flat = (math.prod(scores.shape[:-1]), scores.shape[-1])
    return scores.reshape(flat), labels.reshape(flat), None if mask is None else mask.reshape(flat)


def read_weights(weights: Tensor, shape: torch.Size, lists: Lists) -> Tensor:
    """Weights for scores of this `shape`, in the form of their `lists`. Padding gets 0."""
    check_real("weights", weights)
    try:
        weights = weights.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"weights of shape {tuple(weights.shape)} do not broadcast to {tuple(shape)}"
        ) from None
    scores, _, mask = lists
    weights = masked(weights.reshape(scores.shape).to(scores.dtype), mask)
    return require_nonnegative(weights, "weights must be at least 0")

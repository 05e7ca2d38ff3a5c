"""What a wrapped loss declares about itself, and what it may return."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._stepper import check_choice


def resolve_reduction(loss_fn: Callable[..., Any], requested: str | None) -> str:
    """Follow the loss's own reduction, as an attribute or as a keyword of `functools.partial`."""
    own = getattr(loss_fn, "reduction", None) or getattr(loss_fn, "keywords", {}).get("reduction")
    own = "mean" if own == "batchmean" else own
    if requested is not None:
        check_choice("reduction", requested, ("mean", "sum", "none"))
    if own not in ("mean", "sum"):
        return requested or "mean"
    if requested not in (None, own):
        raise ValueError(f"reduction={requested!r} contradicts the loss's own reduction, {own!r}")
    return own


def offers_derivatives(loss_fn: object) -> bool:
    """Whether the loss is a `FusedLoss`. A subclass that changes only the value is not."""
    for cls in type(loss_fn).__mro__:
        if "derivatives" in vars(cls):
            return hasattr(loss_fn, "output_dims")
        if "forward" in vars(cls) or "__call__" in vars(cls):
            break
    return False


def mask_position(loss_fn: Callable[..., Any]) -> int | None:
    """Where a parameter named `mask` stands among the positional arguments after y."""
    try:
        signature = inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn)
    except ValueError:  # builtins have none
        return None
    names = [name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    return names.index("mask") if "mask" in names else None


def reduce_losses(losses: object, batch_shape: tuple[int, ...], reduction: str) -> Tensor:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        found = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(f"the loss must return one floating-point tensor; got {found}")
    shape = losses.shape
    per_sample = shape[: len(batch_shape)] == batch_shape or shape == (math.prod(batch_shape),)
    partly_reduced = shape == batch_shape[: len(shape)] or shape == (1,)
    if not per_sample and (reduction == "none" or not partly_reduced):
        scalar = "" if reduction == "none" else ", or a scalar"
        raise ValueError(
            f"the loss returned shape {tuple(shape)}. It must return a loss per sample or per element, whose "
            f"shape starts with the batch's {tuple(batch_shape)}{scalar}."
        )
    if reduction == "none" or not shape:
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()

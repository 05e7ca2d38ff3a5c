"""What a wrapped loss declares about itself, and what it may return."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ._core.arguments import REDUCTIONS, check_choice, reduce


def _parameters(loss_fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn).parameters
    except ValueError:  # builtins have none
        return {}


def own_reduction(loss_fn: Callable[..., Any]) -> object:
    """The loss's `reduction`: an attribute, a keyword of `functools.partial`, or a parameter's default."""
    default = getattr(_parameters(loss_fn).get("reduction"), "default", None)
    return getattr(loss_fn, "reduction", None) or getattr(loss_fn, "keywords", {}).get("reduction", default)


def resolve_reduction(own: object, requested: str | None) -> str:
    """Follow the loss's own reduction. Only a loss that does not reduce can be given another."""
    own = "mean" if own == "batchmean" else own
    if requested is None:
        return str(own) if own in REDUCTIONS else "mean"
    check_choice("reduction", requested, REDUCTIONS)
    if own in ("mean", "sum") and requested != own:
        raise ValueError(f"reduction={requested!r} contradicts the loss's own reduction, {own!r}")
    return requested


def mask_position(loss_fn: Callable[..., Any]) -> int | None:
    """Where a parameter named `mask` stands among the positional arguments after y."""
    names = [name for name, p in _parameters(loss_fn).items() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    return names.index("mask") if "mask" in names else None


def reduce_losses(losses: object, batch_shape: tuple[int, ...], reduction: str) -> Tensor:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        found = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(f"the loss must return one floating-point tensor; got {found}")
    shape = tuple(losses.shape)
    if not shape and reduction != "none":
        return losses
    per_sample = shape[: len(batch_shape)] == batch_shape or shape == (math.prod(batch_shape),)
    partly_reduced = shape == batch_shape[: len(shape)] or shape == (1,)
    if not per_sample and (reduction == "none" or not partly_reduced):
        scalar = "" if reduction == "none" else ", or a scalar"
        raise ValueError(
            f"the loss returned shape {shape}. It must return a loss per sample or per element, whose "
            f"shape starts with the batch's {tuple(batch_shape)}{scalar}."
        )
    return reduce(losses, reduction) if shape else losses

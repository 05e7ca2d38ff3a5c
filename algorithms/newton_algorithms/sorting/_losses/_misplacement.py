"""How far a list's items are from their right places: the heavy tail that a relaxed metric lacks."""

import math

import torch
from torch import Tensor

from newton_losses._core.torch_private import is_concrete

from ..._backends import kernels
from .._padding import masked

MISPLACEMENT_WEIGHT = 0.02


def _surpluses(x: Tensor, merits: Tensor, mask: Tensor | None) -> Tensor:
    """The merit that belongs in each item's place, less its own. Tied scores count as rightly ordered."""
    is_plain = is_concrete(x) and not merits.requires_grad
    if is_plain and (kernel := kernels("sorting", x.device.type).get("misplacement")):
        return kernel(x, merits, mask)
    counted = masked(x.isfinite(), mask, False)
    due, by_merit = masked(merits, counted, math.inf).sort(dim=1, stable=True)
    by_score = masked(x.detach(), counted, math.inf).gather(1, by_merit).argsort(dim=1, stable=True)
    return masked(due.scatter(1, by_merit.gather(1, by_score), due) - merits, counted)


def misplacement(
    x: Tensor, gains: Tensor, mask: Tensor | None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Σ sort(m)·sort(x) − Σ m·x and its gradient, for merits m = `MISPLACEMENT_WEIGHT`·gains/Σ|gains|.

    It is 0 exactly when the scores are in the merits' order, and otherwise grows with the distances.
    """
    total = gains.abs().sum(1, keepdim=True)
    merits = gains * (MISPLACEMENT_WEIGHT / torch.where(total > 0, total, 1))
    slopes = _surpluses(x, merits if weights is None else merits * weights, mask)
    return (slopes * x.nan_to_num(0, 0, 0)).sum(1), slopes

"""The exact ranks of labels."""

import math

import torch
from torch import Tensor

from .._dispatch import is_fusable


def average_ranks(labels: Tensor, mask: Tensor | None) -> Tensor:
    """Ranks from 1 among the real items of each list (B, n). Ties share their mean, and a NaN stays NaN."""
    keys = labels.detach() if labels.is_floating_point() else labels.double()
    keys = keys.float() if keys.element_size() < 4 else keys
    keys = keys.clamp(max=torch.finfo(keys.dtype).max)
    keys = keys if mask is None else torch.where(mask, keys, math.inf)
    order = torch.from_numpy(keys.numpy().argsort(1)) if is_fusable(keys) else keys.argsort(1)
    ordered = keys.gather(1, order)
    runs = torch.nn.functional.pad((ordered[:, 1:] != ordered[:, :-1]).cumsum(1), (1, 0))
    sizes = torch.zeros_like(runs).scatter_add(1, runs, torch.ones_like(runs))
    means = (sizes.cumsum(1) - (sizes - 1) / 2).gather(1, runs).to(keys.dtype)
    return torch.where(keys.isnan(), keys, keys.scatter(1, order, means))

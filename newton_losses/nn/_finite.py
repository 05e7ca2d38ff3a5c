"""Lets an overflow through a matrix function, so that a GradScaler sees it and skips the step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..linalg._kernels import is_on_host


def on_finite(function: Callable[[Tensor], Tensor], covariances: Tensor) -> Tensor:
    """`function` of each finite matrix, and NaN for the others, which it would refuse."""
    if is_on_host(covariances) and math.isfinite(covariances.detach().diagonal(0, -2, -1).sum()):
        return function(covariances)
    finite = covariances.diagonal(dim1=-2, dim2=-1).sum(-1).isfinite()[..., None, None]
    eye = torch.eye(covariances.shape[-1], dtype=covariances.dtype, device=covariances.device)
    return function(torch.where(finite, covariances, eye)) * torch.where(finite, 1, math.nan).to(eye.dtype)

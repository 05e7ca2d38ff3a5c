"""The first two moments of samples, with one matrix product in the backward pass where autograd needs two."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Function
from ..linalg._symmetric import without_autocast


class Moments(Function):
    """Maps X, of shape (batch, d, n), to its row means (batch, d, 1) and XXᵀ/n."""

    saves = ("X",)

    @staticmethod
    def forward(X: Tensor) -> tuple[Tensor, Tensor]:
        return X.mean(-1, keepdim=True), (X @ X.mT).div_(X.shape[-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (X,) = ctx.saved_tensors
        scale = 1 / X.shape[-1]
        with without_autocast(X):
            return torch.baddbmm(grads[0], grads[1] + grads[1].mT, X, beta=scale, alpha=scale)

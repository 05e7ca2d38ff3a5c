"""Sums of samples and their products, whose backward pass takes one matrix product and not autograd's two."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import Function
from .._core.precision import without_autocast


class Moments(Function):
    """Maps X, of shape (batch, d, n), to its row sums (batch, d, 1) and XXᵀ."""

    saves = ("X",)

    @staticmethod
    def forward(X: Tensor) -> tuple[Tensor, Tensor]:
        return X.sum(-1, keepdim=True), X @ X.mT

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (X,) = ctx.saved_tensors
        with without_autocast(X):
            return torch.baddbmm(grads[0], grads[1] + grads[1].mT, X)

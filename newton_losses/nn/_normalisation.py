"""What whitening and PCA denoising have in common: centring, running statistics, and one linear map."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from .._core.arguments import check_count, check_positive, promote
from ..linalg._symmetric import without_autocast
from ._moments import Moments


class LinearNormalisation(nn.Module):
    """Computes weight ∘ M(x − mean) + bias in groups of channels, where a subclass derives M."""

    running_mean: Tensor

    def __init__(self, channels: int, group_size: int, eps: float, momentum: float, affine: bool) -> None:
        super().__init__()
        check_count("channels", channels)
        if not isinstance(group_size, int) or group_size < 1 or channels % group_size:
            raise ValueError(f"group_size must divide the {channels} channels; got {group_size!r}")
        check_positive("eps", eps)
        if momentum is None or not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1; got {momentum!r}")
        self.channels, self.group_size, self.eps, self.momentum = channels, group_size, eps, momentum
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(channels))

    def _batch_map(self, covariance: Tensor) -> Tensor:
        """M for a training batch, (groups, d, d) like its covariance. Updates the running statistics."""
        raise NotImplementedError

    def _running_map(self) -> Tensor:
        raise NotImplementedError

    def _track(self, running: Tensor, batch: Tensor) -> None:
        running.lerp_(batch.detach().reshape(running.shape).to(running.dtype), self.momentum)

    def forward(self, x: Tensor) -> Tensor:
        x, dtype = promote("the input", x)
        if x.ndim < 2 or x.shape[1] != self.channels:
            raise ValueError(f"the input must have shape (N, {self.channels}, ...); got {tuple(x.shape)}")
        if x.numel() == 0:
            return x.to(dtype)
        groups = self.channels // self.group_size, self.group_size
        # Large images are multiplied one by one where they lie. Anything else is gathered by channel first.
        by_sample = x.is_contiguous() and math.prod(x.shape[2:]) >= 2 * self.group_size
        with without_autocast(x):
            if by_sample:
                return self._normalise(x.view(len(x), *groups, -1)).view(x.shape).to(dtype)
            by_channel = x.transpose(0, 1)
            y = self._normalise(by_channel.reshape(1, *groups, -1)).view(by_channel.shape).transpose(0, 1)
        return torch.empty_like(x, dtype=dtype).copy_(y)  # in the input's memory layout

    def _normalise(self, x: Tensor) -> Tensor:
        """Maps (parts, groups, d, samples) to (parts · groups, d, samples)."""
        parts, groups, d, _ = x.shape
        if self.training:
            # Shifting by a constant avoids cancellation. The mean's gradient flows through the remainder.
            shift = x.detach().mean((0, 3)).unsqueeze(-1)
            rows = (x - shift).flatten(0, 1)
            remainder, second_moment = Moments.apply(rows)
            if parts > 1:
                remainder = remainder.view(parts, groups, d, 1).mean(0)
                second_moment = second_moment.view(parts, groups, d, d).mean(0)
            matrix = self._batch_map(torch.baddbmm(second_moment, remainder, remainder.mT, alpha=-1))
            self._track(self.running_mean, shift + remainder)
        else:
            rows = (x - self.running_mean.to(x.dtype).view(groups, d, 1)).flatten(0, 1)
            matrix, remainder = self._running_map().to(x.dtype), x.new_zeros(groups, d, 1)
        if self.weight is None or self.bias is None:
            offset = -torch.bmm(matrix, remainder)
        else:
            matrix = self.weight.to(x.dtype).view(groups, d, 1) * matrix
            offset = torch.baddbmm(self.bias.to(x.dtype).view(groups, d, 1), matrix, remainder, alpha=-1)
        if parts > 1:
            offset, matrix = offset.repeat(parts, 1, 1), matrix.repeat(parts, 1, 1)
        return torch.baddbmm(offset, matrix, rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the statistics in float32 through `.half()`: a variance of 300² would overflow."""
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype.itemsize < 4:
                setattr(self, name, originals[name].to(buffer.device, torch.float32))
        return self

"""The running mean and covariance of a normalisation layer."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class RunningStatistics(nn.Module):
    """Moments of all the samples seen, each batch's weighted as in BatchNorm. The first replaces the rest.

    Attributes:
        initial_map: The layer's matrices until it has seen a batch.
        batch_size: The running mean of the number of samples in a batch.
        schedule: A BatchNorm of no channels, which holds the momentum and the count of batches. Tools such as
            `update_bn` and `convert_sync_batchnorm` look for one, and work on the layer through it.
    """

    mean: Tensor
    covariance: Tensor
    batch_size: Tensor
    initial_map: Tensor

    def __init__(self, groups: int, group_size: int, momentum: float | None) -> None:
        super().__init__()
        self.schedule = nn.BatchNorm1d(0, momentum=momentum, affine=False)
        self.register_buffer("mean", torch.zeros(groups, group_size, 1))
        self.register_buffer("covariance", torch.eye(group_size).repeat(groups, 1, 1))
        self.register_buffer("batch_size", torch.ones(()))
        self.register_buffer("initial_map", self.covariance.clone())

    @property
    def batches(self) -> Tensor:
        assert self.schedule.num_batches_tracked is not None
        return self.schedule.num_batches_tracked

    @torch.no_grad()
    def track(self, mean: Tensor, covariance: Tensor, batch_size: int) -> None:
        """Take in a batch, unless it has overflowed."""
        if (momentum := self.schedule.momentum) == 0:
            return
        finite = covariance.diagonal(dim1=1, dim2=2).sum().isfinite()
        weight = ((self.batches + 1).to(self.mean.dtype).reciprocal()).clamp(min=momentum or 0) * finite
        mean, covariance = (x.to(self.mean.dtype).nan_to_num(0.0, 0.0, 0.0) for x in (mean, covariance))
        # The batches' means vary too, which matters when batches are small.
        change = (mean - self.mean) * ((1 - weight).sqrt() * finite)
        self.covariance.lerp_(covariance + change * change.mT, weight)
        self.mean.lerp_(mean, weight)
        self.batch_size.add_((batch_size - self.batch_size) * weight)
        self.batches.add_(finite)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the statistics in float32 through `.half()`: a variance of 300² would overflow."""
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype.itemsize < 4:
                setattr(self, name, originals[name].to(buffer.device, torch.float32))
        return self

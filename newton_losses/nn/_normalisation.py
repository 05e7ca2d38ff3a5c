"""What whitening and PCA denoising have in common: centring, running statistics, and one linear map."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import check_count, check_positive, promote
from .._core.eager import apply
from .._core.precision import without_autocast
from .._core.torch_private import is_concrete
from .._group import Group
from ..linalg._kernels import is_on_host, kernels
from ._finite import on_finite
from ._fused import join
from ._moments import Moments
from ._running import RunningStatistics

Track = Callable[[Tensor, Tensor, int], None]


class LinearNormalisation(nn.Module):
    """Computes weight ∘ M(x − mean) + bias in groups of channels, where a subclass derives M."""

    def __init__(
        self,
        channels: int,
        group_size: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        process_group: Any,
    ) -> None:
        super().__init__()
        check_count("channels", channels)
        if not isinstance(group_size, int) or group_size < 1 or channels % group_size:
            raise ValueError(f"group_size must divide the {channels} channels; got {group_size!r}")
        check_positive("eps", eps)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be None or lie between 0 and 1; got {momentum!r}")
        self.channels, self.group_size, self.eps = channels, group_size, eps
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.running = RunningStatistics(channels // group_size, group_size, momentum)
        self._group = Group(process_group)
        self._last_running_map: tuple[Tensor, Tensor] | None = None

    @property
    def momentum(self) -> float | None:
        return self.running.schedule.momentum

    @momentum.setter
    def momentum(self, value: float | None) -> None:
        self.running.schedule.momentum = value

    @property
    def running_mean(self) -> Tensor:
        return self.running.mean.view(-1)

    def reset_running_stats(self) -> None:
        """Let the next batch replace them."""
        self.running.schedule.reset_running_stats()

    def _map(self, covariance: Tensor, batch_size: Tensor) -> Tensor:
        """M, (groups, d, d) like the covariance, for a layer that trains on batches of this many samples."""
        raise NotImplementedError

    def _kernel_options(self, batch_size: int) -> tuple[float, float, float] | None:
        """What tells the CPU's kernel this layer's M, or None if it cannot compute it."""
        return None

    def _format_1_map(self, state: dict[str, Tensor], prefix: str) -> Tensor:
        """Take the buffers that the first release stored out of `state`, and return the M that they give."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x, dtype = promote("the input", x)
        if x.ndim < 2 or x.shape[1] != self.channels:
            raise ValueError(f"the input must have shape (N, {self.channels}, ...); got {tuple(x.shape)}")
        with without_autocast(x):
            weight, bias = self._affine(x)
            y = self._by_kernel(x, weight, bias)
            if y is None:
                group = self._sharing_group() if self.running.schedule.training else None
                y = self._by_definition(x, weight, bias, group, self.running.track)
        return y.to(dtype)

    def _affine(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight, self.bias
        if weight is None or bias is None:
            return x.new_ones(self.channels), x.new_zeros(self.channels)
        return weight.to(x.dtype), bias.to(x.dtype)

    def _by_kernel(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
        """A training step of one process on the CPU, if a kernel knows this layer's M."""
        running = self.running
        schedule, mean = running.schedule, running.mean
        is_readable = all(map(is_on_host, (x, weight, bias, mean)))
        if not (schedule.training and is_readable and mean.dtype == x.dtype):
            return None
        group, options = self._sharing_group(), self._kernel_options(x.numel() // self.channels)
        if group.shared or options is None:
            return None
        state = mean, running.covariance, running.batch_size, running.batches
        found = kernels("normalisation").normalise(x, weight, bias, state, schedule.momentum, options)
        if found is None:
            return None
        return join(x, weight, bias, found, partial(self._by_definition, group=group, track=None))

    def _by_definition(
        self, x: Tensor, weight: Tensor, bias: Tensor, group: Group | None, track: Track | None
    ) -> Tensor:
        """By the batch's statistics over `group`, or without one by the running statistics."""
        groups, positions = (self.channels // self.group_size, self.group_size), math.prod(x.shape[2:])
        normalise = partial(self._normalise, weight=weight, bias=bias, group=group, track=track)
        # Large images are multiplied one by one where they lie. Anything else is gathered by channel first.
        if x.is_contiguous() and positions >= 2 * self.group_size and x.numel() > 0:
            return normalise(x.view(len(x), *groups, positions)).view(x.shape)
        by_channel = x.transpose(0, 1)
        y = normalise(by_channel.reshape(1, *groups, len(x) * positions))
        return torch.empty_like(x).copy_(y.view(by_channel.shape).transpose(0, 1))  # in x's layout

    def _normalise(
        self, x: Tensor, weight: Tensor, bias: Tensor, group: Group | None, track: Track | None
    ) -> Tensor:
        """Maps (parts, groups, d, samples) to (parts · groups, d, samples)."""
        parts, groups, d, samples = x.shape
        if group is not None and (count := sum(group.counts(x.new_empty(parts * samples, 0)))):
            # Shifting by a constant avoids cancellation. The mean's gradient flows through the remainder.
            shift = group.sum(x.detach().sum((0, 3))).unsqueeze(-1) / count
            rows = (x - shift).flatten(0, 1)
            sums = torch.cat(apply(Moments, rows), 2).view(parts, groups, d, 1 + d).sum(0)
            remainder, second_moment = (group.differentiable_sum(sums) / count).split([1, d], 2)
            covariance = second_moment - remainder * remainder.mT
            matrix = on_finite(partial(self._map, batch_size=x.new_full((), count)), covariance)
            if track is not None:
                track(shift + remainder, covariance, count)
        else:
            rows = (x - self.running.mean.to(x.dtype)).flatten(0, 1)
            matrix, remainder = self._running_map().to(x.dtype), x.new_zeros(groups, d, 1)
        matrix = weight.view(groups, d, 1) * matrix
        offset = torch.baddbmm(bias.view(groups, d, 1), matrix, remainder, alpha=-1)
        if parts > 1:
            offset, matrix = offset.repeat(parts, 1, 1), matrix.repeat(parts, 1, 1)
        return torch.baddbmm(offset, matrix, rows)

    def _sharing_group(self) -> Group:
        schedule = self.running.schedule
        if (
            isinstance(schedule, nn.SyncBatchNorm)
            and not self._group.shared
            and torch.distributed.is_initialized()
        ):
            self._group = Group(schedule.process_group or torch.distributed.group.WORLD)
        return self._group

    def _running_map(self) -> Tensor:
        """Decomposes again only when the statistics have changed, by whatever means."""
        running = self.running
        key = torch.cat([running.covariance.flatten(), running.batch_size.view(1)])
        known = self._last_running_map if is_concrete(key) else None
        if (
            known is None
            or known[0].device != key.device
            or known[0].dtype != key.dtype
            or not torch.equal(known[0], key)
        ):
            known = key, self._map(running.covariance, running.batch_size)
            if is_concrete(key):
                self._last_running_map = known
        return torch.where(running.batches > 0, known[1], running.initial_map)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}running_mean" in state_dict:  # format 1 held M, from which the covariance cannot be had
            mean, matrix = state_dict.pop(f"{prefix}running_mean"), self._format_1_map(state_dict, prefix)
            with torch.device(mean.device):
                fresh = (
                    RunningStatistics(len(matrix), matrix.shape[1], None)
                    .to(mean.dtype)
                    .state_dict(prefix=f"{prefix}running.")
                )
            state_dict.update(fresh)
            state_dict[f"{prefix}running.mean"] = mean.view(len(matrix), -1, 1)
            state_dict[f"{prefix}running.initial_map"] = matrix
        super()._load_from_state_dict(state_dict, prefix, *args)

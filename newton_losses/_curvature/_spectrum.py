"""What the Hessians measured so far say about the curvature."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._scalars import TINY
from ._basis import Axes, Basis, rotated_axes
from ._gains import choose_gains
from ._measurement import PARTS, Measurement
from ._problem import Problem

# The newest batch's least weight in the running means.
_LEAST_RATE = 0.25


class Spectrum(NamedTuple):
    """Running means over the measured batches, each of which is first scaled to a curvature of 1.

    Attributes:
        factors: The matrices whose eigenvectors make the basis.
        mean: The curvature along each vector of the basis. Until a batch is measured, any `lone_image`.
        variance: Its variance from one sample to the next.
        gains: P's eigenvalues.
        batches: How many batches were measured.
        parts: How many parts those had.
        scale: The mean size of the last batch's curvatures.
    """

    basis: Basis
    factors: tuple[Tensor, ...]
    mean: Tensor
    variance: Tensor
    gains: Tensor
    batches: float = 0.0
    parts: float = 0.0
    scale: float = 0.0

    @classmethod
    def unknown(cls, axes: Axes, device: torch.device | str) -> "Spectrum":
        zeros = torch.zeros(math.prod(axes), dtype=torch.float64, device=device)
        factors = tuple(zeros[0].expand(axes[position], axes[position]) for position in rotated_axes(axes))
        return cls(Basis(axes, factors), factors, zeros, zeros, zeros + 1)

    @property
    def lone_image(self) -> Tensor | None:
        return self.mean if not self.batches and self.mean.any() else None

    def idle(self) -> "Spectrum":
        """After a probe has found nothing to correct."""
        mean = self.mean if self.batches else torch.zeros_like(self.mean)
        return self._replace(mean=mean, gains=torch.ones_like(mean))

    def after(self, problem: Problem, measurement: Measurement) -> "Spectrum":
        rate, device = max(1 / (self.batches + 1), _LEAST_RATE), problem.rows.device
        factors = tuple(
            old.to(device).lerp(new / (torch.linalg.vector_norm(new) + TINY), rate)
            for old, new in zip(self.factors, measurement.factors(), strict=True)
        )
        basis = Basis(self.basis.axes, tuple(torch.linalg.eigh(x).eigenvectors.contiguous() for x in factors))
        curvatures, error = measurement.curvatures(basis, self.gains.to(device))
        counts = measurement.counts
        latest = (counts * curvatures).sum(0) / counts.sum()
        scale = latest.abs().mean().item() + TINY
        mean = self.mean.to(device).lerp(latest / scale, rate)
        squares = (counts * (curvatures / scale - mean).square()).sum(0)
        variance = squares / max(len(counts) - rate, 1) + error / scale / scale
        variance = self.variance.to(device).lerp(variance, rate)
        parts = self.parts + len(counts)
        gains = (
            choose_gains(problem, basis, mean, variance, scale) if parts >= PARTS else torch.ones_like(mean)
        )
        return Spectrum(basis, factors, mean, variance, gains, self.batches + 1, parts, scale)

    def pack(self) -> Tensor:
        axes = self.basis.axes
        header = torch.tensor(
            [self.batches, self.parts, self.scale, len(axes), *axes], dtype=torch.float64, device="cpu"
        )
        tensors = (self.mean, self.variance, self.gains, *self.factors, *self.basis.matrices)
        return torch.cat([header, *(x.flatten().cpu() for x in tensors)])

    @classmethod
    def unpack(cls, packed: Tensor) -> "Spectrum":
        batches, parts, scale, dims = packed[:4].tolist()
        axes, body = tuple(map(int, packed[4 : 4 + int(dims)].tolist())), packed[4 + int(dims) :]
        lengths = 2 * [axes[position] for position in rotated_axes(axes)]
        mean, variance, gains, *flat = body.split([math.prod(axes)] * 3 + [n * n for n in lengths])
        matrices, half = tuple(x.view(n, n) for x, n in zip(flat, lengths, strict=True)), len(flat) // 2
        return cls(
            Basis(axes, matrices[half:]), matrices[:half], mean, variance, gains, batches, parts, scale
        )

"""Measures a batch's Hessian in a few parts of the batch, whose disagreement shows how far to trust it."""

import math

import torch
from torch import Tensor

from ._basis import LARGEST_MATRIX, Axes, Basis, rotated_axes
from ._problem import Problem

PARTS = 4
# A loss that forms each sample's matrix is asked for no more entries than this.
_ENTRIES = 2**19
_ENTRIES_AT_ONCE = 2**20
_PROBES, _ROUNDS = 4, 3
# A Hessian that takes more products than this is first probed, to see whether it has anything to offer.
_CHEAP = 64
_LEAST_ANISOTROPY = 0.05
# A curvature whose variance over samples is this many times its squared mean says nothing of the next sample.
MOST_VARIATION = 30.0


class Measurement:
    """The Hessians of one batch, over all processes. Sample i belongs to part i mod 4.

    Attributes:
        counts: The number of samples in each part, (parts, 1).
        work: The Hessian-vector products taken so far. A matrix counts as m of them.
        lone_image: The probe's image under a single sample's Hessian, if there was none to compare it with.
    """

    def __init__(self, problem: Problem, axes: Axes) -> None:
        assert problem.hessians is not None
        self._hessians, self._group, self._axes = problem.hessians(), problem.group, axes
        (own, self._size), device = problem.rows.shape, problem.rows.device
        count = sum(problem.counts)
        if not self._hessians.matrix_free:
            count = min(count, max(PARTS, _ENTRIES // self._size**2))
        parts, first = min(PARTS, count), sum(problem.counts[: self._group.rank])
        samples = torch.arange(first, first + own, device=device)
        members = (samples % parts == torch.arange(parts, device=device).unsqueeze(1)) & (samples < count)
        counts = [[len(range(part, count, parts))] for part in range(parts)]
        self.counts = torch.tensor(counts, dtype=torch.float64, device=device)
        self._weights, self._fractions = members / self.counts, self.counts.T / count
        self._generator = torch.Generator().manual_seed(0)
        self._matrices: Tensor | None = None
        self.work = 0
        self.lone_image: Tensor | None = None

    def is_promising(self, earlier: Tensor | None) -> bool:
        """False if one probe shows a multiple of the identity, or samples that have nothing in common.

        A batch of one is compared with the `lone_image` of an `earlier` one, if that is given.
        """
        if not self._hessians.matrix_free:
            return self._size <= LARGEST_MATRIX
        if self._size <= _CHEAP:
            return True
        probe = self._signs(1)
        images, counts = self._products(probe)[:, 0], self.counts
        if len(images) == 1 and earlier is None:
            self.lone_image = images[0]
        elif len(images) == 1 and earlier is not None:
            images, counts = torch.stack([earlier.to(images), images[0]]), counts.expand(2, 1)
        mean = counts.T / counts.sum() @ images
        variance = (counts * (images - mean).square()).sum() / max(len(images) - 1, 1)
        square, isotropic = mean.square().sum(), (mean * probe).sum().square() / self._size
        anisotropic = square - isotropic - 2 * variance / counts.sum()
        return bool((anisotropic > _LEAST_ANISOTROPY * isotropic) & (variance < MOST_VARIATION * square))

    def factors(self) -> list[Tensor]:
        """For each rotated axis, the mean Hessian among the outputs that vary along that axis alone."""
        if self._size <= LARGEST_MATRIX:
            self._matrices = self._group.sum(self._hessians.sums(self._weights))
            self.work += self._size
            factors = [torch.tensordot(self._fractions[0], self._matrices, 1)]
        else:
            factors = [self._factor(position) for position in rotated_axes(self._axes)]
        return [(factor + factor.T).mul_(0.5) for factor in factors]

    def curvatures(self, basis: Basis, gains: Tensor) -> tuple[Tensor, Tensor | float]:
        """vᵀHv for each part and each vector of the basis, and the squared error of estimating that.

        A large output's come from random probes. Each round of them is whitened by the round before, or by
        the last `gains`, so that the stiff directions do not drown the others.
        """
        if self._matrices is not None:
            (vectors,) = basis.matrices
            return (self._matrices @ vectors).mul_(vectors).sum(1), 0.0
        for _ in range(_ROUNDS):
            probes = self._signs(_PROBES) * gains
            estimates = basis.analyse(self._products(basis.synthesise(probes))) / probes
            by_probe = torch.tensordot(self._fractions[0], estimates, 1)
            mean_square = by_probe.square().mean(0)
            gains = (
                torch.where(mean_square > 0, mean_square / mean_square.mean(), 1.0).clamp(min=1e-24) ** -0.25
            )
        return estimates.mean(1), by_probe.var(0) / _PROBES

    def _factor(self, position: int) -> Tensor:
        length, inner = self._axes[position], math.prod(self._axes[position + 1 :])
        outer, weights = self._size // (length * inner), self._fractions @ self._weights
        lines = torch.eye(length, dtype=torch.float64, device=weights.device)
        rows = []
        for some in lines.split(max(1, _ENTRIES_AT_ONCE // self._size)):
            probes = some[:, None, :, None].expand(-1, outer, -1, inner).flatten(1)
            rows.append(self._products(probes, weights).view(-1, outer, length, inner).mean((1, 3)))
        return torch.cat(rows)

    def _products(self, vectors: Tensor, weights: Tensor | None = None) -> Tensor:
        self.work += len(vectors)
        return self._group.sum(
            self._hessians.products(self._weights if weights is None else weights, vectors)
        )

    def _signs(self, count: int) -> Tensor:
        bits = torch.randint(2, (count, self._size), generator=self._generator, device="cpu")
        return (2 * bits - 1).to(self.counts)

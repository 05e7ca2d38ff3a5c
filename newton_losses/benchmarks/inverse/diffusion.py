"""Poisson's and Darcy's equations, −∇·(a∇u) = f, on the unit interval or square with u = 0 on the border."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np
import torch
from scipy.linalg import solveh_banded
from torch import Tensor
from torch.nn.functional import pad

_INSTANCES = {"train": 8192, "validation": 256, "test": 512}
_SINES, _COSINES = 6, 3
_CONTRAST = 0.3


class Diffusion:
    """Finite differences on `size` inner points a side. The network is given the terms' weights.

    f is a sum of six sines with normal weights. For Darcy, log a is a sum of three cosines, the j-th with a
    normal weight of deviation 0.3/j. For Poisson, a is 1.
    """

    source = "generated fields"

    def __init__(self, size: int, dims: int, *, darcy: bool) -> None:
        self.shape, self._darcy = (size,) * dims, darcy
        self.instances, self.solutions = cache(self._instances), cache(self._solutions)

    def _instances(self, split: str) -> tuple[Tensor, ...]:
        """The weights, f, and for Darcy a between neighbours along each axis."""
        dims, size = len(self.shape), self.shape[0]
        sines, cosines = _SINES, _COSINES if self._darcy else 0
        generator = torch.Generator().manual_seed(list(_INSTANCES).index(split))
        weights = torch.randn(_INSTANCES[split], sines + cosines, generator=generator)
        points, edges = (torch.arange(first, size + 1) / (size + 1) for first in (1.0, 0.5))
        # This factor gives the first sine's solution its own weight.
        source = dims * math.pi**2 * _series(weights[:, :sines], torch.sin, [points] * dims)
        if not self._darcy:
            return weights, source
        amplitudes = weights[:, sines:] * _CONTRAST / torch.arange(1, cosines + 1)
        grids = ([edges if axis == along else points for axis in range(dims)] for along in range(dims))
        return weights, source, *(_series(amplitudes, torch.cos, grid).exp() for grid in grids)

    def residual(self, prediction: Tensor, *arguments: Tensor) -> Tensor:
        (source, *conductivities), dims = arguments, len(self.shape)
        for axis in range(dims):
            slopes = pad(prediction, (0, 0) * (dims - 1 - axis) + (1, 1)).diff(dim=axis + 1)
            fluxes = conductivities[axis] * slopes if conductivities else slopes
            source = source.add(fluxes.diff(dim=axis + 1), alpha=(self.shape[0] + 1) ** 2)
        return -source

    def _solutions(self, split: str) -> Tensor:
        _, sources, *fields = (x.double().numpy() for x in self.instances(split))
        if not fields:
            dims = range(len(self.shape))
            bands = _bands(
                [np.ones([n + (axis == along) for axis, n in enumerate(self.shape)]) for along in dims]
            )
            found = solveh_banded(bands, sources.reshape(len(sources), -1).T, lower=True).T
        else:
            pairs = zip(sources, zip(*fields, strict=True), strict=True)
            found = np.stack([solveh_banded(_bands(a), f.ravel(), lower=True) for f, a in pairs])
        return torch.tensor(found.reshape(sources.shape) / (self.shape[0] + 1) ** 2, dtype=torch.float32)


def _series(weights: Tensor, wave: Callable[[Tensor], Tensor], grid: list[Tensor]) -> Tensor:
    """Σ weightⱼ · wave(jπx) on a grid, or in two dimensions Σ weightⱼ · wave(jπx) · wave(jπy)."""
    frequencies = math.pi * torch.arange(1, weights.shape[1] + 1)
    fields = [reduce(torch.outer, [wave(frequency * x) for x in grid]) for frequency in frequencies]
    return torch.tensordot(weights, torch.stack(fields), 1)


def _bands(conductivities: Sequence[np.ndarray]) -> np.ndarray:
    """The diagonal of A times the squared spacing, and the bands below it."""
    dims, size = len(conductivities), conductivities[0].shape[0] - 1
    bands = np.zeros((size ** (dims - 1) + 1, size**dims))
    for axis, a in enumerate(conductivities):
        before, after = np.delete(a, -1, axis), np.delete(a, 0, axis)
        bands[0] += (before + after).ravel()
        np.moveaxis(after, axis, 0)[-1] = 0  # the last point's next neighbour is the border
        bands[size ** (dims - 1 - axis)] -= after.ravel()
    return bands

"""A training step of whitening or of PCA denoising, as `LinearNormalisation` defines it, and its gradient.

Both decompose a matrix B made from the covariance, and map by F diag(scales), where F is a function of B.
Whitening has unit scales. The remainder is the mean less the shift, which is the rounded mean.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import as_array, inline, jit
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import WIDTH, zeros
from .._decompose import decompose
from .._symmetric import slack
from .bases import assemble_one, weigh
from .samples import affine, as_samples, from_samples, moments

_LARGEST_GROUP = 512
_MOST_NARROW_ENTRIES = 200_000  # in images whose groups fill no vector; beyond this, BLAS is faster

# eps; the share of the correlations that is kept; the rank, which is a fraction if below 1, and 0 to whiten.
Options = tuple[float, float, float]
PullBack = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@jit
def _statistics(sums: Array, products: Array, count: int, options: Options, outputs: Arrays) -> bool:
    """Returns whether they are finite."""
    (eps, share, rank), (remainder, scales, covariance, B) = options, outputs
    (groups, d), trace = sums.shape, B.dtype.type(0)
    for g in range(groups):
        for i in range(d):
            remainder[g, i] = sums[g, i] / count
        for i in range(d):
            for j in range(d):
                covariance[g, i, j] = products[g, i, j] * (1 / count) - remainder[g, i] * remainder[g, j]
            scales[g, i] = 1 / math.sqrt(covariance[g, i, i] + eps) if rank else 1.0
            trace += covariance[g, i, i]
        for i in range(d):
            for j in range(d):
                B[g, i, j] = covariance[g, i, j] * (scales[g, i] * scales[g, j]) * share
            if not rank:
                B[g, i, i] = covariance[g, i, i] + eps
    return math.isfinite(trace)


@jit
def _track(running: Arrays, momentum: float, mean: Array, covariance: Array, count: int) -> None:
    (means, covariances, batch_size, batches), (groups, d) = running, mean.shape
    weight, change = max(1 / (batches[()] + 1), momentum), zeros(d, 0.0)
    for g in range(groups):
        for i in range(d):
            change[i] = mean[g, i] - means[g, i, 0]
            means[g, i, 0] = (1 - weight) * means[g, i, 0] + weight * mean[g, i]
        for i in range(d):
            for j in range(d):
                newest = covariance[g, i, j] + (1 - weight) * (change[i] * change[j])
                covariances[g, i, j] = (1 - weight) * covariances[g, i, j] + weight * newest
    batch_size[()] += (count - batch_size[()]) * weight
    batches[()] += 1


@inline
def _gains(out: Array, values: Array, floors: Array, rank: float) -> None:
    """F's eigenvalues."""
    d, total, left_out = len(values), 0.0, 0.0
    for i in range(d):
        total += values[i]
    for i in range(d):
        left_out += values[i]
        if rank:
            out[i] = left_out > (1 - rank) * total if rank < 1 else d - i <= rank
        else:
            out[i] = 1 / math.sqrt(max(values[i], floors[i]))


@jit
def _forward(found: Arrays, bias: Array, rank: float, maps: Array, offset: Array) -> None:
    """Write F, and the transposed map and the offset that give the output."""
    weight, remainder, scales, _, F, values, rows, floors = found
    groups, d = values.shape
    gains, scratch = zeros(d, F[0, 0, 0]), zeros((d, d), F[0, 0, 0])
    for g in range(groups):
        _gains(gains, values[g], floors[g], rank)
        assemble_one(F[g], gains, rows[g], scratch)
        for i in range(d):
            offset[g, i] = bias[g, i]
        for j in range(d):
            for i in range(d):
                maps[0, g, j, i] = entry = weight[g, i] * (F[g, j, i] * scales[g, j])
                offset[g, i] -= entry * remainder[g, j]


@inline
def _divided_differences(out: Array, gains: Array, values: Array, floors: Array, rank: float) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            if rank:
                gap = values[j] - values[i]
                out[i, j] = (gains[j] - gains[i]) / gap if abs(gap) > max(floors[i], floors[j]) else 0
            else:
                out[i, j] = -(gains[i] * gains[i]) / (gains[i] + gains[j]) * (gains[j] * gains[j])


@jit
def _backward(
    found: Arrays, sums: Array, products: Array, count: int, options: Options, outputs: Arrays
) -> None:
    """From the cotangent's moments, write the weight's gradient, and the maps and offset that give x's."""
    weight, remainder, scales, covariance, F, values, rows, floors = found
    (_, share, rank), (maps, offset, by_weight), (groups, d) = options, outputs, values.shape
    gains, by_scales, work = zeros(d, F[0, 0, 0]), zeros(d, 0.0), zeros((4, d, d), F[0, 0, 0])
    by_B, differences = work[0], work[1]
    for g in range(groups):
        s, of_samples, of_cotangent = scales[g], maps[0, g], maps[1, g]
        for j in range(d):
            by_scales[j] = offset[g, j] = 0
        for i in range(d):  # back through the map, to F
            total = 0.0
            for j in range(d):
                by_map = products[g, i, j] - sums[g, i] * remainder[g, j]
                total += by_map * F[g, i, j] * s[j]
                by_scales[j] += weight[g, i] * by_map * F[g, i, j]
                by_B[i, j] = weight[g, i] * by_map * s[j]
                of_cotangent[i, j] = weight[g, i] * (F[g, i, j] * s[j])
                offset[g, j] -= of_cotangent[i, j] * (sums[g, i] / count)
            by_weight[g, i] = total
        _gains(gains, values[g], floors[g], rank)
        _divided_differences(differences, gains, values[g], floors[g], rank)
        weigh(by_B, rows[g], differences, by_B, work[2], work[3])
        for i in range(d):  # back to the covariance, whose diagonal is not shrunk and sets the scales
            for j in range(d):
                by_scales[j] += 2 * by_B[i, j] * covariance[g, i, j] * s[i]
                of_samples[i, j] = by_B[i, j] * s[i] * s[j] * (2 * share / count)
        for i in range(d):
            through_scale = by_scales[i] * s[i] / 2 if rank else 0.0
            of_samples[i, i] = (by_B[i, i] - through_scale) * s[i] * s[i] * (2 / count)
            for j in range(d):
                offset[g, j] -= of_samples[i, j] * remainder[g, i]


def normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, ...],
    momentum: float | None,
    options: Options,
) -> tuple[Tensor, PullBack] | None:
    """The output, and the function from `x` and a cotangent to three gradients. It updates `running`."""
    (groups, d, _), channels_last = running[0].shape, not x.is_contiguous()
    if d > _LARGEST_GROUP or (channels_last and not x.movedim(1, -1).is_contiguous()):
        return None
    if d < WIDTH and x.ndim > 2 and not channels_last and x.numel() > _MOST_NARROW_ENTRIES:
        return None
    samples, count = as_samples(x, channels_last), x.numel() // (groups * d)
    shift, dtype = torch.from_numpy(samples).mean((0, 2)).numpy(), samples.dtype
    remainder, scales, offset = np.empty((3, groups, d), dtype)
    covariance, B, F = np.empty((3, groups, d, d), dtype)
    if not _statistics(
        *moments(samples, samples, shift, d), count, options, (remainder, scales, covariance, B)
    ):
        return None
    require = "symmetric" if options[2] else "semidefinite"
    spectrum = [part.numpy() for part in decompose(torch.from_numpy(B), slack(x, x.dtype), require, True)]
    if momentum != 0:
        state, mean = tuple(part.numpy() for part in running), shift.reshape(groups, d) + remainder
        _track(state, float(momentum or 0), mean, covariance, count)
    found = as_array(weight).reshape(groups, d), remainder, scales, covariance, F, *spectrum
    maps = np.empty((1, groups, d, d), dtype)
    _forward(found, as_array(bias).reshape(groups, d), options[2], maps, offset)

    def pull_back(x: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        samples, G = as_samples(x, channels_last), as_samples(cotangent, channels_last)
        sums, products = moments(G, samples, shift, d)
        maps, offset, by_weight = (
            np.empty((2, groups, d, d), dtype),
            np.empty_like(scales),
            np.empty_like(scales),
        )
        _backward(found, sums, products, count, options, (maps, offset, by_weight))
        by_x = from_samples(affine(G, samples, shift, maps, offset.ravel()), x.shape, channels_last)
        return by_x, torch.from_numpy(by_weight.ravel()), torch.from_numpy(sums.ravel().astype(dtype))

    y = affine(samples, samples, shift, maps, offset.ravel())
    return from_samples(y, x.shape, channels_last), pull_back

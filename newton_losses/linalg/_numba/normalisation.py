"""A training step of whitening or of PCA denoising: `LinearNormalisation._normalise` with its exact gradient.

Both decompose a matrix B made from the covariance, and map by M = f(B) diag(scales). Whitening has unit scales.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._core.launcher import as_array, inline, jit
from ..._core.simd import Array, Arrays
from ..._core.simd.lanes import zeros
from .._decompose import decompose
from .._symmetric import slack
from .bases import assemble_one, weigh
from .samples import affine, moments

_LARGEST_GROUP = 256

# eps; the share of the correlations that is kept; and the rank, which is a fraction if below 1, or 0 to whiten.
Options = tuple[float, float, float]
PullBack = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@inline
def _add_workers(sums: Array, products: Array) -> tuple[Array, Array]:
    total, flat = sums[0], products.reshape(len(products), -1)
    for worker in range(1, len(sums)):
        for c in range(len(total)):
            total[c] += sums[worker, c]
        for k in range(flat.shape[1]):
            flat[0, k] += flat[worker, k]
    return total, products[0]


@jit
def _statistics(moments: Arrays, count: int, options: Options, vectors: Array, matrices: Array) -> bool:
    """Write the remainder of the mean and the scales; the covariance and B. False if they are not finite."""
    (sums, products), (eps, share, rank) = _add_workers(*moments), options
    remainder, scales, covariance, B = vectors[0], vectors[1], matrices[0], matrices[1]
    (groups, d, _), trace = B.shape, B.dtype.type(0)
    for g in range(groups):
        for i in range(d):
            remainder[g, i] = sums[g * d + i] / count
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
def _track(
    running: Arrays, momentum: float, shift: Array, vectors: Array, matrices: Array, count: int
) -> None:
    (mean, covariance, batch_size, batches), (groups, d) = running, vectors.shape[1:]
    weight, change = max(1 / (batches[()] + 1), momentum), zeros(d, 0.0)
    for g in range(groups):
        for i in range(d):
            change[i] = (shift[g * d + i] + vectors[0, g, i]) - mean[g, i, 0]
            mean[g, i, 0] = (1 - weight) * mean[g, i, 0] + weight * (shift[g * d + i] + vectors[0, g, i])
        for i in range(d):
            for j in range(d):
                newest = matrices[0, g, i, j] + (1 - weight) * (change[i] * change[j])
                covariance[g, i, j] = (1 - weight) * covariance[g, i, j] + weight * newest
    batch_size[()] += (count - batch_size[()]) * weight
    batches[()] += 1


@inline
def _gains(out: Array, values: Array, floors: Array, rank: float) -> None:
    """f at the eigenvalues."""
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
def _forward(found: Arrays, weight: Array, bias: Array, rank: float, maps: Array, offset: Array) -> None:
    """Write f(B) over B, and what `affine` needs."""
    vectors, matrices, values, rows, floors = found
    (groups, d), remainder, scales, F = values.shape, vectors[0], vectors[1], matrices[1]
    gains, scratch = zeros(d, F[0, 0, 0]), zeros((d, d), F[0, 0, 0])
    for g in range(groups):
        _gains(gains, values[g], floors[g], rank)
        assemble_one(F[g], gains, rows[g], scratch)
        first = max(g * d, 0)
        for i in range(d):
            offset[first + i] = bias[first + i]
        for j in range(d):
            for i in range(d):
                maps[0, g, j, i] = entry = weight[first + i] * (F[g, j, i] * scales[g, j])
                offset[first + i] -= entry * remainder[g, j]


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
    found: Arrays, weight: Array, moments: Arrays, count: int, options: Options, maps: Array, out: Array
) -> None:
    """Write what `affine` needs for the input's gradient. `out` gets its offset, and the other two gradients."""
    (vectors, matrices, values, rows, floors), (sums, products), (_, share, rank) = (
        found,
        _add_workers(*moments),
        options,
    )
    (groups, d), number = values.shape, values[0, 0]
    gains, by_scales, work = zeros(d, number), zeros(d, 0.0), zeros((4, d, d), number)
    by_B, differences = work[0], work[1]
    for g in range(groups):
        remainder, scales, covariance, F = vectors[0, g], vectors[1, g], matrices[0, g], matrices[1, g]
        first = max(g * d, 0)
        for j in range(d):
            by_scales[j] = out[0, first + j] = 0
        for i in range(d):
            total, factor, by_weight = sums[first + i], weight[first + i], 0.0
            for j in range(d):
                by_map = products[g, i, j] - total * remainder[j]
                by_weight += by_map * F[i, j] * scales[j]
                by_scales[j] += factor * by_map * F[i, j]
                by_B[i, j] = factor * by_map * scales[j]
                maps[1, g, i, j] = factor * (F[i, j] * scales[j])
                out[0, first + j] -= maps[1, g, i, j] * (total / count)
            out[1, first + i], out[2, first + i] = by_weight, total
        _gains(gains, values[g], floors[g], rank)
        _divided_differences(differences, gains, values[g], floors[g], rank)
        weigh(by_B, rows[g], differences, by_B, work[2], work[3])
        for i in range(d):
            for j in range(d):
                by_scales[j] += 2 * by_B[i, j] * covariance[i, j] * scales[i]
                maps[0, g, i, j] = by_B[i, j] * scales[i] * scales[j] * (2 * share / count)
        for i in range(d):
            by_variance = (
                (by_B[i, i] - by_scales[i] * scales[i] / 2 if rank else by_B[i, i]) * scales[i] * scales[i]
            )
            maps[0, g, i, i] = by_variance * (2 / count)
            for j in range(d):
                out[0, first + j] -= maps[0, g, i, j] * remainder[i]


def _as_samples(x: Tensor, channels_last: bool) -> Array:
    array = x.numpy(force=True)
    if channels_last:
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)).reshape(-1, array.shape[1], 1)
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1)


def _from_samples(samples: Array, shape: torch.Size, channels_last: bool) -> Tensor:
    if channels_last:
        return torch.from_numpy(np.moveaxis(samples.reshape(shape[0], *shape[2:], shape[1]), -1, 1))
    return torch.from_numpy(samples.reshape(shape))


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
    samples, factors = _as_samples(x, channels_last), as_array(weight)
    count, dtype = samples.size // (groups * d), samples.dtype
    shift = torch.from_numpy(samples).mean((0, 2)).numpy()
    vectors, matrices = np.empty((2, groups, d), dtype), np.empty((2, groups, d, d), dtype)
    if not _statistics(moments(samples, samples, shift, d), count, options, vectors, matrices):
        return None
    B = torch.from_numpy(matrices[1])
    parts = decompose(B, slack(B, B.dtype), "symmetric" if options[2] else "semidefinite", True)
    if momentum != 0:
        _track(
            tuple([part.numpy() for part in running]), float(momentum or 0), shift, vectors, matrices, count
        )
    found = vectors, matrices, *[part.numpy() for part in parts]
    maps, offset = np.empty((1, groups, d, d), dtype), np.empty_like(shift)
    _forward(found, factors, as_array(bias), options[2], maps, offset)

    def pull_back(x: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        samples, G = _as_samples(x, channels_last), _as_samples(cotangent, channels_last)
        maps, out = np.empty((2, groups, d, d), dtype), np.empty((3, groups * d), dtype)
        _backward(found, factors, moments(G, samples, shift, d), count, options, maps, out)
        by_x = _from_samples(affine(G, samples, shift, maps, out[0]), x.shape, channels_last)
        return by_x, torch.from_numpy(out[1].copy()), torch.from_numpy(out[2].copy())

    return _from_samples(affine(samples, samples, shift, maps, offset), x.shape, channels_last), pull_back

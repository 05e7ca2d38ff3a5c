"""Sorts for the other kernels: whole batches with NumPy's vectorised sort, and single lists from inside."""

import math

import numpy as np

from newton_losses._core.launcher import borrowing, inline, jit
from newton_losses._core.simd import Array
from newton_losses._core.simd.bitonic import sort
from newton_losses._core.simd.dual import as_lanes
from newton_losses._core.simd.elementary import least
from newton_losses._core.simd.lanes import WIDTH, constant, is_zero, lane, where

from .workspace import vectors_for

_INDEX_BITS = 32
_MAGNITUDE = 2**63 - 1


@jit
def _keys(bits: Array, keys: Array) -> None:
    """Integers in the order of the float32 numbers with these bits, each with its index in the low half."""
    for i in range(len(bits)):
        for j in range(bits.shape[1]):
            magnitude = np.int64(bits[i, j] & 0x7FFFFFFF)
            keys[i, j] = ((-magnitude if bits[i, j] < 0 else magnitude) << _INDEX_BITS) | j


def argsort(rows: Array) -> Array:
    if rows.dtype != np.float32 or rows.size < 256 or rows.shape[1] > 2**_INDEX_BITS:
        return rows.argsort(1).view(np.uint64)
    keys = np.empty(rows.shape, np.int64)  # sorting is faster than argsort
    _keys(rows.view(np.int32), keys)
    keys.sort(1)
    keys &= 2**_INDEX_BITS - 1
    return keys.view(np.uint64)


def fill_padding(scores: Array, counts: Array, filler: float = math.inf) -> Array:
    n = scores.shape[1]
    return (
        scores if counts[counts.argmin()] == n else np.where(np.arange(n) < counts[:, None], scores, filler)
    )


@inline
def _flip(bits: int) -> int:
    """Between a float64's bits and an integer in the same order. It is its own inverse."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


@inline
def _ordinal(value: float) -> int:
    return _flip(np.float64(value + 0.0).view(np.int64))  # the sum turns −0 into 0


@inline
def _number(ordinal: int) -> float:
    return np.int64(_flip(ordinal)).view(np.float64)


@borrowing
def largest(scores: Array, n: int, count: int, keys: Array, hits: Array, out: Array) -> np.intp:
    """The `count` largest of n scores from `read_row`, in rising order.

    It deals the scores into about 2·count groups. Only a few more than `count` of them can then exceed the
    count-th largest of the groups' maxima, and only those are sorted.

    Returns:
        How many `hits` there are. No other vector of scores holds one above `out[0]`.
    """
    vectors, size, groups, bound = as_lanes(scores), vectors_for(n), vectors_for(2 * count), -math.inf
    if 2 * groups < size:
        for group in range(groups):
            top = vectors[group]
            for v in range(group + groups, size, groups):
                top = np.maximum(top, vectors[np.uintp(v)])
            for at in range(WIDTH):
                keys[group * WIDTH + at] = _ordinal(lane(top, at))
        sort(keys, groups * WIDTH)
        bound = _number(keys[groups * WIDTH - count])
    hit = found = np.uintp(0)
    for v in range(size):
        hits[hit] = v
        hit += np.uintp(not is_zero(where(vectors[v] > bound, constant(scores, 1), 0)))
    for v in hits[:hit]:
        for at in range(WIDTH):
            score = scores[np.uintp(v * WIDTH + at)]
            keys[found] = _ordinal(score)
            found += np.uintp(score > bound)
    sort(keys, np.intp(found))
    for q in range(count):
        place = np.intp(found) - count + q
        out[q] = bound if place < 0 else _number(keys[place])
    return np.intp(hit)


@borrowing
def order_real_items(values: Array, scores: Array, n: int, keys: Array, items: Array) -> np.intp:
    """List the items whose score is not −∞ by their `values`, stably. Returns how many have the lowest.

    Those need no sorting, and in retrieval they are nearly all. A key holds the item in its lowest bits.
    """
    bits, lows, first, count = 1, constant(values, math.inf), np.uintp(0), np.uintp(0)
    while n >> bits:
        bits += 1
    for v in range(vectors_for(n)):
        lows = np.minimum(lows, where(as_lanes(scores)[v] > -math.inf, as_lanes(values)[v], math.inf))
    lowest = least(lows)
    for v in range(vectors_for(n)):
        is_lowest = (as_lanes(scores)[v] > -math.inf) & (as_lanes(values)[v] == lowest)
        if is_zero(where(is_lowest, 0, constant(values, 1))):
            for at in range(WIDTH):
                items[first + np.uintp(at)] = v * WIDTH + at
            first += np.uintp(WIDTH)
            continue
        for j in range(v * WIDTH, (v + 1) * WIDTH):
            value, is_real = values[np.uintp(j)], scores[np.uintp(j)] > -math.inf
            items[first], keys[count] = j, _ordinal(value) >> bits << bits | j
            first += np.uintp(is_real & (value == lowest))
            count += np.uintp(is_real & (value != lowest))
    _sort_items(values, items[first : first + count], bits, keys)
    return np.intp(first)


@borrowing
def _sort_items(values: Array, items: Array, bits: int, keys: Array) -> None:
    """By the keys, and then once more wherever the bits that those lack decide the order."""
    low, stop = (1 << bits) - 1, 0
    sort(keys, len(items))
    for q in range(len(items)):
        items[q] = keys[q] & low
    while stop < len(items) - 1:
        start, stop = stop, stop + 1
        if values[np.uintp(items[stop])] < values[np.uintp(items[start])]:
            high = _ordinal(values[items[stop]]) >> bits
            while start and _ordinal(values[items[start - 1]]) >> bits == high:
                start -= 1
            while stop < len(items) and _ordinal(values[items[stop]]) >> bits == high:
                stop += 1
            for q in range(start, stop):
                keys[q - start] = (_ordinal(values[items[q]]) & low) << bits | items[q]
            sort(keys, stop - start)
            for q in range(start, stop):
                items[q] = keys[q - start] & low

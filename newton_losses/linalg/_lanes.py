"""A Numba eigensolver for many small matrices: eight at a time, one in each SIMD lane.

LAPACK spends most of a small problem waiting on the divisions and square roots of single rotations. The
same Householder reduction and implicit QR steps, written without branches, serve eight matrices at once.
"""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from ._simd import LANES, if_above, load, store

_THREADING_WORK = 5e7  # about 7 ms; for less, torch's idle threads still spin on the other cores


def _jit(function: Callable[..., Any]) -> Any:
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


# Rows of the scratch array: the tridiagonal matrix, the reflections' factors, a vector, constants, and then
# the cosines and sines of up to _PENDING sweeps.
_DIAGONAL, _BESIDE, _BETA, _WORK, _CONSTANTS, _ROTATIONS = range(6)
_PENDING = 24


@_jit
def _constants(t: Any) -> Any:
    return load(t, _CONSTANTS, 0), load(t, _CONSTANTS, 1), load(t, _CONSTANTS, 2)


@_jit
def _tridiagonalise(a: Any, t: Any, n: int) -> None:
    """Reduce the upper triangle of `a` into `t`, leaving reflection k in the rest of row k."""
    zero, one, tiny = _constants(t)
    for k in range(n - 1):
        squares = zero
        for j in range(k + 1, n):
            squares = squares + load(a, k, j) * load(a, k, j)
            store(t, _WORK, j, zero)
        signed = math.copysign(math.sqrt(squares), load(a, k, k + 1))
        head = load(a, k, k + 1) + signed
        beta = if_above(math.fabs(signed), tiny * tiny, one / (signed * head), zero)
        store(a, k, k + 1, head)
        store(t, _BESIDE, k, zero - signed)
        store(t, _BETA, k, beta)
        overlap = zero
        for i in range(k + 1, n):  # p = βAv
            v = load(a, k, i)
            p = load(t, _WORK, i) + load(a, i, i) * v
            for j in range(i + 1, n):
                entry = load(a, i, j)
                p = p + entry * load(a, k, j)
                store(t, _WORK, j, load(t, _WORK, j) + entry * v)
            store(t, _WORK, i, beta * p)
            overlap = overlap + beta * p * v
        for i in range(n - 1, k, -1):  # A ← A − vwᵀ − wvᵀ, with w = p − ½β(pᵀv)v
            v = load(a, k, i)
            w = load(t, _WORK, i) - beta * overlap / (one + one) * v
            store(t, _WORK, i, w)
            for j in range(i, n):
                store(a, i, j, load(a, i, j) - v * load(t, _WORK, j) - w * load(a, k, j))
    for k in range(n):
        store(t, _DIAGONAL, k, load(a, k, k))
    store(t, _BESIDE, n - 1, zero)


@_jit
def _multiply_reflections(a: Any, t: Any, n: int) -> None:
    """Overwrite `a` with the basis, in rows, in which the matrix is tridiagonal."""
    zero, one, _ = _constants(t)
    for k in range(n - 1, -1, -1):
        for i in range(n - 1, k, -4):  # four sums at once hide each other's latency
            i1, i2, i3 = max(i - 1, k), max(i - 2, k), max(i - 3, k)
            p, q, r, s = zero, zero, zero, zero
            for j in range(k + 1, n):
                v = load(a, k, j)
                p, q = p + load(a, i, j) * v, q + load(a, i1, j) * v
                r, s = r + load(a, i2, j) * v, s + load(a, i3, j) * v
            for row in range(i, max(i - 4, k), -1):
                overlap, p, q, r = p * load(t, _BETA, k), q, r, s
                for j in range(k + 1, n):
                    store(a, row, j, load(a, row, j) - overlap * load(a, k, j))
        for j in range(k + 1, n):
            store(a, k, j, zero)
            store(a, j, k, zero)
        store(a, k, k, one)


@_jit
def _split(t: Any, last: int) -> None:
    """Zero the entries beside the diagonal that no shift could resolve."""
    zero, _, tiny = _constants(t)
    for k in range(last):
        beside = load(t, _BESIDE, k)
        size = math.fabs(load(t, _DIAGONAL, k)) + math.fabs(load(t, _DIAGONAL, k + 1))
        store(t, _BESIDE, k, if_above(math.fabs(beside), tiny * (size + math.sqrt(tiny)), beside, zero))


@_jit
def _sweep(t: Any, last: int, slot: int) -> None:
    """One implicit QR step on rows up to `last`, each lane shifted towards its last unsettled eigenvalue."""
    zero, one, tiny = _constants(t)
    upper, lower, beside = zero, zero, one
    for k in range(last):
        size = math.fabs(load(t, _BESIDE, k))
        upper = if_above(size, zero, load(t, _DIAGONAL, k), upper)
        lower = if_above(size, zero, load(t, _DIAGONAL, k + 1), lower)
        beside = if_above(size, zero, size, beside)
    half = (upper - lower) / (one + one)
    shift = lower - beside * beside / (half + math.copysign(math.sqrt(half * half + beside * beside), half))

    x, bulge, linked, b = zero, zero, zero, load(t, _BESIDE, 0)
    for k in range(last):
        upper, lower = load(t, _DIAGONAL, k), load(t, _DIAGONAL, k + 1)
        # After a split, the block that follows starts a bulge of its own.
        x, bulge = if_above(linked, zero, x, upper - shift), if_above(linked, zero, bulge, b)
        r = math.sqrt(x * x + bulge * bulge)
        rotates = if_above(r, tiny * tiny, math.fabs(bulge), zero)
        c, s = if_above(rotates, zero, x / r, one), if_above(rotates, zero, bulge / r, zero)
        if k > 0:
            store(t, _BESIDE, k - 1, if_above(linked, zero, if_above(rotates, zero, r, x), zero))
        change = (lower - upper) * s + (c + c) * b
        store(t, _DIAGONAL, k, upper + s * change)
        store(t, _DIAGONAL, k + 1, lower - s * change)
        linked, following = math.fabs(load(t, _BESIDE, k)), load(t, _BESIDE, k + 1)
        x, bulge, b = c * change - b, s * following, c * following
        store(t, _ROTATIONS + 2 * slot, k, c)
        store(t, _ROTATIONS + 2 * slot + 1, k, s)
    store(t, _BESIDE, last - 1, x)


@_jit
def _rotate(a: Any, t: Any, lasts: Any, width: int) -> None:
    """Apply the pending sweeps to the basis, four columns at a time so that they stay in the cache."""
    for j in range(0, width, 4):
        for slot, last in enumerate(lasts):
            carried = load(a, 0, j), load(a, 0, j + 1), load(a, 0, j + 2), load(a, 0, j + 3)
            for k in range(last):
                c, s = load(t, _ROTATIONS + 2 * slot, k), load(t, _ROTATIONS + 2 * slot + 1, k)
                p, q = _turn(a, k, j, c, s, carried[0]), _turn(a, k, j + 1, c, s, carried[1])
                carried = p, q, _turn(a, k, j + 2, c, s, carried[2]), _turn(a, k, j + 3, c, s, carried[3])
            for offset in range(4):
                store(a, last, j + offset, carried[offset])


@_jit
def _turn(a: Any, k: int, j: int, c: Any, s: Any, upper: Any) -> Any:
    lower = load(a, k + 1, j)
    store(a, k, j, c * upper + s * lower)
    return c * lower - s * upper


@_jit
def _diagonalise(a: Any, t: Any, n: int, width: int) -> None:
    sweeps, lasts = 0, np.empty(_PENDING, np.intp)
    _split(t, n - 1)
    for last in range(n - 1, 0, -1):
        for lane in range(LANES):
            while t[_BESIDE, last - 1, lane] != 0:
                _sweep(t, last, sweeps % _PENDING)
                lasts[sweeps % _PENDING] = last
                _split(t, last)
                sweeps += 1
                if sweeps % _PENDING == 0:
                    _rotate(a, t, lasts, width)
                if sweeps > 30 * n:
                    raise RuntimeError("the eigendecomposition did not converge")
    _rotate(a, t, lasts[: sweeps % _PENDING], width)


@_jit
def _solve(A: Any, values: Any, rows: Any, a: Any, t: Any) -> None:
    count, n, width = rows.shape
    scales, order = np.ones(LANES), np.empty(n, np.intp)
    for first in range(0, count, LANES):
        for lane in range(LANES):
            matrix = A[min(first + lane, count - 1)]
            largest = 0.0
            for i in range(n):
                for j in range(i, n):
                    largest = max(largest, abs(matrix[i, j]))
            # A power of two rounds nothing.
            scales[lane] = math.ldexp(0.5, max(math.frexp(largest)[1], -1000))
            factor = 1 / scales[lane]
            for i in range(n):
                for j in range(i, n):
                    a[i, j, lane] = matrix[i, j] * factor
        _tridiagonalise(a, t, n)
        if width:
            _multiply_reflections(a, t, n)
        _diagonalise(a, t, n, width)
        for lane in range(min(LANES, count - first)):
            for i in range(n):  # an insertion sort
                j = i
                while j > 0 and t[_DIAGONAL, order[j - 1], lane] > t[_DIAGONAL, i, lane]:
                    order[j] = order[j - 1]
                    j -= 1
                order[j] = i
            for i in range(n):
                values[first + lane, i] = t[_DIAGONAL, order[i], lane] * scales[lane]
                for j in range(width):
                    rows[first + lane, i, j] = a[order[i], j, lane]


def _solve_part(A: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
    n = A.shape[-1]
    pitch = 4 * math.ceil(n / 4) + 6  # whole blocks of columns, padded so that rows do not share cache sets
    memory = np.zeros((n + _ROTATIONS + 2 * _PENDING) * pitch * LANES + 16, A.dtype)
    aligned = memory[-memory.ctypes.data % 64 // A.itemsize :][: len(memory) - 16].reshape(-1, pitch, LANES)
    aligned[n + _CONSTANTS, :3] = [[0], [1], [np.finfo(A.dtype).eps / 2]]
    _solve(A, values, rows, aligned[:n], aligned[n:])


def solve(A: np.ndarray, vectors: bool, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Ascending eigenvalues and rows of eigenvectors, for contiguous, finite matrices (count, n, n)."""
    count, n, _ = A.shape
    outputs = np.empty((count, n), A.dtype), np.empty((count, n, n if vectors else 0), A.dtype)
    share = LANES * math.ceil(count / LANES / threads)
    if share >= count or count * n * n * (n + 50) < _THREADING_WORK:
        _solve_part(A, *outputs)
    else:
        own, *others = zip(*(np.split(x, range(share, count, share)) for x in (A, *outputs)), strict=True)
        with ThreadPoolExecutor(len(others)) as pool:
            results = pool.map(_solve_part, *zip(*others, strict=True))
            _solve_part(*own)
            list(results)
    return outputs

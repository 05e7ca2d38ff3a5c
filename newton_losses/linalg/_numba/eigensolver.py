"""A Numba eigensolver for many small matrices: eight at a time, one in each SIMD lane.

LAPACK spends most of a small problem waiting on the divisions and square roots of single rotations. The
same Householder reduction and implicit QR steps, written without branches, serve eight matrices at once.
"""

from ..._core.launcher import helper, inline
from ..._core.simd import Array, Vector, Vectors
from ..._core.simd.elementary import absolute, epsilon, sqrt
from ..._core.simd.lanes import is_zero, where, zeros

_PENDING = 24  # sweeps whose rotations are applied to the basis together


@inline
def _with_sign(size: Vector, sign: Vector) -> Vector:
    return where(sign < 0, 0 - size, size)


@helper
def _tridiagonalise(a: Vectors, diagonal: Vectors, beside: Vectors, betas: Vectors, zero: Vector) -> None:
    """Reduce the upper triangle of `a`, leaving reflection k in the rest of row k."""
    n, tiny, work = len(a), epsilon(zero) / 2, diagonal  # the diagonal is written last
    for k in range(n - 1):
        squares = overlap = zero
        for j in range(k + 1, n):
            squares += a[k, j] * a[k, j]
            work[j] = zero
        signed = _with_sign(sqrt(squares), a[k, k + 1])
        a[k, k + 1] += signed
        betas[k] = beta = where(absolute(signed) > tiny * tiny, 1 / (signed * a[k, k + 1]), 0)
        beside[k] = 0 - signed
        for i in range(k + 1, n):  # p = βAv
            v = a[k, i]
            p = work[i] + a[i, i] * v
            for j in range(i + 1, n):
                p += a[i, j] * a[k, j]
                work[j] += a[i, j] * v
            work[i] = beta * p
            overlap += beta * p * v
        for i in range(n - 1, k, -1):  # A ← A − vwᵀ − wvᵀ, with w = p − ½β(pᵀv)v
            v = a[k, i]
            work[i] = w = work[i] - beta * overlap / 2 * v
            for j in range(max(i, 0), n):  # `max` lets the compiler drop its test for negative indices
                a[i, j] = a[i, j] - v * work[j] - w * a[k, j]
    for k in range(n):
        diagonal[k] = a[k, k]
    beside[n - 1] = zero


@helper
def _multiply_reflections(a: Vectors, betas: Vectors, zero: Vector) -> None:
    """Overwrite `a` with the basis, in rows, in which the matrix is tridiagonal."""
    n = len(a)
    for k in range(n - 1, -1, -1):
        after = range(max(k + 1, 0), n)
        for i in range(n - 1, k, -4):  # four sums at once hide each other's latency
            i1, i2, i3 = max(i - 1, k), max(i - 2, k), max(i - 3, k)
            p, q, r, s = zero, zero, zero, zero
            for j in after:
                v = a[k, j]
                p, q = p + a[i, j] * v, q + a[i1, j] * v
                r, s = r + a[i2, j] * v, s + a[i3, j] * v
            for row in range(i, max(i - 4, k), -1):
                overlap, p, q, r = p * betas[k], q, r, s
                for j in after:
                    a[row, j] -= overlap * a[k, j]
        for j in after:
            a[k, j] = a[j, k] = zero
        a[k, k] = zero + 1


@inline
def _split(diagonal: Vectors, beside: Vectors, last: int, tiny: Vector) -> None:
    """Zero the entries beside the diagonal that no shift could resolve."""
    for k in range(last):
        size = absolute(diagonal[k]) + absolute(diagonal[k + 1])
        beside[k] = where(absolute(beside[k]) > tiny * (size + sqrt(tiny)), beside[k], 0)


@inline
def _sweep(diagonal: Vectors, beside: Vectors, last: int, rotations: Vectors, zero: Vector) -> None:
    """One implicit QR step on rows up to `last`, each lane shifted towards its last unsettled eigenvalue."""
    upper, lower, b, tiny = zero, zero, zero + 1, epsilon(zero) / 2
    for k in range(last):
        unsettled = beside[k] != 0
        upper, lower = where(unsettled, diagonal[k], upper), where(unsettled, diagonal[k + 1], lower)
        b = where(unsettled, beside[k], b)
    half = (upper - lower) / 2
    shift = lower - b * b / (half + _with_sign(sqrt(half * half + b * b), half))

    x, bulge, linked, b = zero, zero, zero != 0, beside[0]
    for k in range(last):
        upper, lower = diagonal[k], diagonal[k + 1]
        # After a split, the block that follows starts a bulge of its own.
        x, bulge = where(linked, x, upper - shift), where(linked, bulge, b)
        r = sqrt(x * x + bulge * bulge)
        rotates = (r > tiny * tiny) & (bulge != 0)
        c, s = where(rotates, x / r, 1), where(rotates, bulge / r, 0)
        if k > 0:
            beside[k - 1] = where(linked, where(rotates, r, x), 0)
        change = (lower - upper) * s + (c + c) * b
        diagonal[k], diagonal[k + 1] = upper + s * change, lower - s * change
        linked, following = beside[k] != 0, beside[k + 1]
        x, bulge, b = c * change - b, s * following, c * following
        rotations[k, 0], rotations[k, 1] = c, s
    beside[last - 1] = x


@inline
def _turn(a: Vectors, k: int, j: int, c: Vector, s: Vector, upper: Vector) -> Vector:
    lower = a[k + 1, j]
    a[k, j] = c * upper + s * lower
    return c * lower - s * upper


@helper
def _rotate(a: Vectors, rotations: Vectors, lasts: Array, width: int) -> None:
    """Apply the pending sweeps to the basis, four columns at a time so that they stay in the cache."""
    for j in range(0, width, 4):
        for sweep, last in enumerate(lasts):
            carried = a[0, j], a[0, j + 1], a[0, j + 2], a[0, j + 3]
            for k in range(last):
                c, s = rotations[sweep, k, 0], rotations[sweep, k, 1]
                p, q = _turn(a, k, j, c, s, carried[0]), _turn(a, k, j + 1, c, s, carried[1])
                carried = p, q, _turn(a, k, j + 2, c, s, carried[2]), _turn(a, k, j + 3, c, s, carried[3])
            for offset in range(4):
                a[last, j + offset] = carried[offset]


@helper
def _diagonalise(a: Vectors, diagonal: Vectors, beside: Vectors, rotations: Vectors, width: int) -> bool:
    """Returns whether the sweeps converged."""
    n, zero = len(a), beside[-1]
    sweeps, lasts, tiny = 0, zeros(_PENDING, 0), epsilon(zero) / 2
    _split(diagonal, beside, n - 1, tiny)
    for last in range(n - 1, 0, -1):
        while not is_zero(beside[last - 1]) and sweeps <= 30 * n:
            _sweep(diagonal, beside, last, rotations[sweeps % _PENDING], zero)
            lasts[sweeps % _PENDING] = last
            _split(diagonal, beside, last, tiny)
            sweeps += 1
            if sweeps % _PENDING == 0:
                _rotate(a, rotations, lasts, width)
    _rotate(a, rotations, lasts[: sweeps % _PENDING], width)
    return sweeps <= 30 * n


@inline
def workspace(n: int, zero: Vector) -> tuple[Vectors, Vectors, Vectors]:
    """Room for the matrices, for three vectors of which the first gets the eigenvalues, and for rotations."""
    pitch = (n + 3) // 4 * 4 + 6  # whole blocks of columns, padded so that rows fall in different cache sets
    return zeros((n, pitch), zero), zeros((3, n), zero), zeros((_PENDING, n, 2), zero)


@inline
def solve(a: Vectors, vectors: Vectors, rotations: Vectors, width: int, zero: Vector) -> bool:
    """Turn the upper triangles in `a` into rows of eigenvectors, unless `width` is 0. False if that fails."""
    diagonal, beside, betas = vectors[0], vectors[1], vectors[2]
    _tridiagonalise(a, diagonal, beside, betas, zero)
    if width:
        _multiply_reflections(a, betas, zero)
    return _diagonalise(a, diagonal, beside, rotations, width)

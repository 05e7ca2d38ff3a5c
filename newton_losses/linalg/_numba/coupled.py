"""The coupled iterations on one matrix. An iterate is its padded value, then its tangent if it has one."""

from ..._core.launcher import helper
from ..._core.simd import Array
from ..._core.simd.lanes import WIDTH, constant, where
from .matrices import borrowed, columns_of, in_lanes
from .products import multiply


@helper
def _invert(a: Array, n: int, scratch: Array) -> None:
    """By Gauss-Jordan elimination, in place. A matrix so nearly definite needs no pivoting."""
    rows, pivot_row, zero = in_lanes(a), in_lanes(scratch), constant(a, 0)
    for k in range(n):
        pivot = a[k, k]
        for b in range(len(pivot_row)):
            pivot_row[b] = where(columns_of(b, zero) != k, rows[k, b], 1) / pivot
        for i in range(n):
            factor, columns = a[i, k], columns_of(0, zero)
            for b in range(len(pivot_row)):
                rows[i, b] = where(columns != k, rows[i, b], 0) - pivot_row[b] * factor
                columns += WIDTH
        for b in range(len(pivot_row)):
            rows[k, b] = pivot_row[b]


@helper
def _times(out: Array, x: Array, y: Array, n: int) -> None:
    multiply(out[0], x[0], y[0], n, False)
    if len(out) > 1:
        multiply(out[1], x[1], y[0], n, False)
        multiply(out[1], x[0], y[1], n, True)


@helper
def _affine(out: Array, x: Array, n: int, offset: float, factor: float) -> None:
    source, target, zero = in_lanes(x), in_lanes(out), constant(x, 0)
    for part in range(len(x)):
        for b in range(source.shape[2]):
            columns = columns_of(b, zero)
            for i in range(n):
                diagonal = where(columns == i, offset if part == 0 else 0.0, zero)
                target[part, i, b] = source[part, i, b] * factor + diagonal


@helper
def _step(t: Array, p: Array, n: int, weights: Array, scratch: Array) -> None:
    """A tangent is carried only through steps that need no inverse."""
    a, b, c = weights[0], weights[1], weights[2]
    if c == 0:
        _affine(t, p, n, a, b)
    else:
        _affine(t, p, n, 1 / c, 1.0)
        _invert(t[0], n, scratch)
        _affine(t, t, n, b / c, (a - b / c) / c)


@helper
def run(iterates: Array, n: int, weights: Array, inverse: bool, scratch: Array) -> Array:
    """Start from the first of four `iterates`, and return the one that holds the result."""
    iterates, weights = borrowed(iterates), borrowed(weights)
    y, z, t, spare = iterates[0], iterates[1], iterates[2], iterates[3]
    _step(t, y, n, weights[0], scratch)
    _affine(z, t, n, 0.0, 1.0)
    for step in range(1, len(weights)):
        _times(spare, y, t, n)
        y, spare = spare, y
        if step > 1:
            _times(spare, t, z, n)
            z, spare = spare, z
        _times(spare, z, y, n)
        _step(t, spare, n, weights[step], scratch)
    if inverse and len(weights) == 1:
        return z
    _times(spare, t if inverse else y, z if inverse else t, n)
    return spare

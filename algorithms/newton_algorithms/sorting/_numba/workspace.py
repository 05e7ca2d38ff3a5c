"""The scratch rows in which a kernel holds one list, and the moves into and out of them."""

import math

from newton_losses._core.launcher import borrowing, inline
from newton_losses._core.simd import Array
from newton_losses._core.simd.lanes import WIDTH, zeros


@inline
def vectors_for(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH


@inline
def workspace(rows: int, n: int, like: float) -> Array:
    """Rows with room for a number at each gap of n items, in whole vectors."""
    return zeros((rows, vectors_for(n + 1) * WIDTH), like)


@borrowing
def gather(source: Array, orders: Array, i: int, count: int, work: Array, row: int) -> None:
    for q in range(count):
        work[row, q] = source[i, orders[i, q]]


@borrowing
def scatter(work: Array, row: int, orders: Array, i: int, count: int, target: Array) -> None:
    for q in range(count):
        target[i, orders[i, q]] = work[row, q]


@borrowing
def read_row(x: Array, mask: Array, i: int, n: int, row: Array) -> int:
    """Copy n scores of list i into whole vectors, with −∞ for padding. An empty mask means none.

    Returns:
        How many are finite, or −1 if one is NaN or +∞.
    """
    count = strays = 0
    for j in range(n):
        row[j] = score = x[i, j] if not len(mask) or mask[i, j] else -math.inf
        count, strays = count + (score > -math.inf), strays + (not score < math.inf)
    for j in range(n, vectors_for(n) * WIDTH):
        row[j] = -math.inf
    return -1 if strays else count

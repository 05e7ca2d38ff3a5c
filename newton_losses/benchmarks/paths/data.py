"""The form in which real and synthetic maps reach the task."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

TILE = 8  # pixels along the side of a cell


@dataclass(frozen=True)
class Split:
    """N maps of k×k cells.

    Attributes:
        tiles: From indices to those maps' pixels, cell by cell: (n, k, k, 8, 8, 3) uint8.
        costs: The true costs, (N, k, k) float64. Training never sees them.
        paths: The labels, (N, k, k) bool.
    """

    tiles: Callable[[Tensor], Tensor]
    costs: Tensor
    paths: Tensor


@dataclass(frozen=True)
class Maps:
    """`splits` holds "train", "validation" and "test". `checksum` tells one data set from another."""

    name: str
    checksum: str
    splits: dict[str, Split]


def as_images(tiles: Tensor) -> Tensor:
    """(n, k, k, 8, 8, 3) to (n, 8k, 8k, 3)."""
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)

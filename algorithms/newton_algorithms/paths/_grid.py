"""Grids: costs on cells."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from torch import Tensor

from newton_losses._core.arguments import check_choice


@dataclass(frozen=True)
class Grid:
    """How to move over a map of any size whose last two axes hold a cost per cell.

    A path pays for every cell on it, both ends included. A diagonal move costs nothing extra.

    Args:
        neighbours: 8 allows diagonal moves; 4 does not.
        source: (row, column) of the first cell. Negative indices count from the end.
        target: (row, column) of the last cell.

    Examples:
        >>> import torch
        >>> from newton_algorithms import shortest_path
        >>> shortest_path(torch.tensor([[1.0, 5.0], [1.0, 1.0]]), Grid(neighbours=4))
        tensor([[1., 0.],
                [1., 1.]])
    """

    neighbours: int = 8
    source: tuple[int, int] = (0, 0)
    target: tuple[int, int] = (-1, -1)

    dims: ClassVar[int] = 2

    def __post_init__(self) -> None:
        check_choice("neighbours", self.neighbours, (4, 8))
        for name, cell in (("source", self.source), ("target", self.target)):
            is_pair = isinstance(cell, tuple | list) and len(cell) == 2
            if not is_pair or not all(isinstance(index, Integral) for index in cell):
                raise ValueError(f"{name} must be a (row, column) pair of integers; got {cell!r}")

    def _operands(self, costs: Tensor) -> tuple[None, list[int]]:
        if costs.dim() < 2 or costs.shape[-2] == 0 or costs.shape[-1] == 0:
            raise ValueError(
                f"costs on a grid must have shape (..., height, width) with at least one cell; got "
                f"{tuple(costs.shape)}. For costs on edges, pass a Graph."
            )
        height, width = costs.shape[-2:]
        numbers = [int(self.neighbours)]
        for name, (row, column) in (("source", self.source), ("target", self.target)):
            if not (-height <= row < height and -width <= column < width):
                raise ValueError(f"{name} {(row, column)} lies outside the {height}×{width} grid")
            numbers.append(int(row) % height * width + int(column) % width)
        return None, numbers

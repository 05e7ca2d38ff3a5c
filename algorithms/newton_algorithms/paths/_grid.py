"""Grids: costs on cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from newton_losses._core.arguments import check_choice

from ..smoothing._solutions import cast
from ._masks import build_masks
from ._topology import Operands
from ._trips import outside_grid

# One (row, column), or (..., 2) of them.
Cells = Sequence[Any] | np.ndarray | Tensor


@dataclass(frozen=True)
class Grid:
    """How to move over a map of any size whose last two axes hold a cost per cell.

    A path pays for every cell on it, both ends included. A diagonal move costs nothing extra.

    Args:
        neighbours: 8 allows diagonal moves; 4 does not.
        source: (row, column) of the first cell. Negative indices count from the end. A list, an array or a
            tensor of shape (..., 2) gives each problem its own, and broadcasts against the costs' batch axes.
        target: The last cell, likewise.

    Examples:
        >>> from newton_algorithms import shortest_path
        >>> shortest_path(torch.tensor([[1.0, 5.0], [1.0, 1.0]]), Grid(neighbours=4))
        tensor([[1., 0.],
                [1., 1.]])
    """

    neighbours: int = 8
    source: Cells = (0, 0)
    target: Cells = (-1, -1)
    _ends: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    dims: ClassVar[int] = 2
    is_acyclic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("neighbours", self.neighbours, (4, 8))
        if _is_pair(self.source) and _is_pair(self.target):
            return
        source, target = _as_cells("source", self.source), _as_cells("target", self.target)
        try:
            ends = (
                (source, target) if source.shape == target.shape else torch.broadcast_tensors(source, target)
            )
        except RuntimeError:
            shapes = f"{tuple(source.shape)} and {tuple(target.shape)}"
            raise ValueError(f"sources and targets must broadcast together; got shapes {shapes}") from None
        object.__setattr__(self, "_ends", torch.cat(ends, -1))

    def masks(self, routes: Iterable[Cells], shape: Sequence[int], *, sparse: bool = False) -> Tensor:
        """Labels of shape (routes, height, width), from sequences of (row, column) of any lengths.

        Args:
            routes: Each cell must be a neighbour of the one before it, or the same.
            shape: (height, width).
            sparse: Whether to return a sparse COO tensor, whose size follows the routes' lengths.

        Examples:
            >>> Grid().masks([[(0, 0), (1, 1)]], (2, 2))
            tensor([[[1., 0.],
                     [0., 1.]]])
        """
        (height, width), places = shape, [np.empty(0, np.int64)]
        for index, route in enumerate(routes):
            cells = _as_cells(f"route {index}", route).numpy().reshape(-1, 2)
            if (outside := ((cells < 0) | (cells >= (height, width))).any(1)).any():
                raise outside_grid(f"in route {index},", tuple(cells[outside][0].tolist()), height, width)
            spans = np.abs(np.diff(cells, axis=0))
            if (jumps := (spans.max(1) if self.neighbours == 8 else spans.sum(1)) > 1).any():
                tail, head = map(tuple, cells[jumps.argmax() :][:2].tolist())
                raise ValueError(f"no move leads from {tail} to {head} in route {index}")
            places.append((index * height + cells[:, 0]) * width + cells[:, 1])
        return build_masks(np.concatenate(places), (len(places) - 1, height, width), sparse=sparse)

    def _operands(self, costs: Tensor) -> Operands:
        *_, height, width = 0, 0, *costs.shape
        if not height or not width:
            raise ValueError(
                f"costs on a grid must have shape (..., height, width) with at least one cell; got "
                f"{tuple(costs.shape)}. For costs on edges, pass a Graph."
            )
        numbers = [int(self.neighbours)]
        if self._ends is None:
            numbers += (
                _node("source", self.source, height, width),
                _node("target", self.target, height, width),
            )
        return Operands(self._ends, None, numbers)


def _node(name: str, cell: Cells, height: int, width: int) -> int:
    row, column = cell
    if not (-height <= row < height and -width <= column < width):
        raise outside_grid(name, (row, column), height, width)
    return int(row) % height * width + int(column) % width


def _is_pair(cell: object) -> bool:
    return isinstance(cell, tuple | list) and len(cell) == 2 and all(isinstance(i, Integral) for i in cell)


def _as_cells(name: str, cells: Cells) -> Tensor:
    problem = f"{name} must be a (row, column) pair of integers, or have shape (..., 2)"
    if isinstance(cells, tuple | list) and any(isinstance(x, Tensor) and x.dim() for x in cells):
        raise ValueError(
            f"{problem}; got a sequence of tensors. A DataLoader turns pairs into [rows, columns]: join "
            "those with torch.stack(..., -1)."
        )
    try:
        tensor = cells if isinstance(cells, Tensor) else torch.tensor(np.array(cells), device="cpu")
    except (TypeError, ValueError):
        raise ValueError(f"{problem}; got {cells!r}") from None
    if tensor.shape[-1:] != (2,) or tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise ValueError(f"{problem}; got {tensor.dtype} of shape {tuple(tensor.shape)}")
    return cast(tensor.cpu(), torch.int64)

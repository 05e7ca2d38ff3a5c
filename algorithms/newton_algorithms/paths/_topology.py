"""The one form in which grids and graphs reach the solvers."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

# What the exact solver gives in place of a number of moves.
UNREACHABLE, INVALID = -1, -2

_SIDES = ((-1, 0), (0, -1), (0, 1), (1, 0))
_CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))


class Topology(NamedTuple):
    """Arcs `starts[v]` to `starts[v + 1]` enter node v. Arc a leaves `tails[a]` and costs `costs[slots[a]]`.

    On a grid an arc costs what the cell it enters does. `fewest_moves` ignores costs and walls.
    """

    starts: np.ndarray
    tails: np.ndarray
    slots: np.ndarray
    source: int
    target: int
    fewest_moves: int
    is_grid: bool


def pack_arcs(nodes: int, tails: np.ndarray, heads: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """`starts`, `tails` and `slots` end to end, so that an operator can take them as one tensor."""
    order = np.argsort(heads, kind="stable")
    starts = np.searchsorted(heads[order], np.arange(nodes + 1))
    return np.concatenate([starts, tails[order], slots[order]]).astype(np.int32)


def unpack_arcs(packed: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    packed = packed.view(np.uint32)  # spares the kernels a test for negative indices
    middle = (nodes + 1 + len(packed)) // 2
    return packed[: nodes + 1], packed[nodes + 1 : middle], packed[middle:]


def topology_of(costs: Tensor, arcs: Tensor | None, numbers: list[int]) -> Topology:
    """Rebuild a topology from the operands that a `Graph` or a `Grid` gave to an operator."""
    if arcs is None:
        return _grid_topology(*costs.shape[-2:], *numbers)
    nodes, source, target, fewest_moves = numbers
    return Topology(*unpack_arcs(arcs.numpy(), nodes), source, target, fewest_moves, False)


@lru_cache(maxsize=32)
def _grid_topology(height: int, width: int, neighbours: int, source: int, target: int) -> Topology:
    moves = np.array(_SIDES + _CORNERS if neighbours == 8 else _SIDES)
    cells = np.arange(height * width)
    rows, columns = cells[:, None] // width + moves[:, 0], cells[:, None] % width + moves[:, 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    heads = inside.nonzero()[0]
    packed = pack_arcs(len(cells), (rows * width + columns)[inside], heads, heads)
    spans = abs(source // width - target // width), abs(source % width - target % width)
    fewest_moves = max(spans) if neighbours == 8 else sum(spans)
    return Topology(*unpack_arcs(packed, len(cells)), source, target, fewest_moves, True)

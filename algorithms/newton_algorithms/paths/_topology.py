"""The one form in which grids and graphs reach the solvers."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

_SIDES = ((-1, 0), (0, -1), (0, 1), (1, 0))
_CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))
_NO_NODES = np.empty(0, np.uint32)
NODES_IN_CACHE = 2**13  # a larger graph's search would wait for memory


class Operands(NamedTuple):
    """A `Graph` or a `Grid` in the types that an operator can take.

    Attributes:
        ends: Each problem's own, as (..., 2) node numbers or (..., 4) rows and columns. None if shared.
        arcs: The result of `pack_graph`. None on a grid.
        numbers: A graph's counts of nodes and arcs and whether it is directed, or a grid's neighbours. Any
            shared ends follow.
    """

    ends: Tensor | None
    arcs: Tensor | None
    numbers: list[int]


class Adjacency(NamedTuple):
    """Node v has arcs `starts[v]` to `starts[v + 1]`. Arc a joins `neighbours[a]`, at `costs[slots[a]]`."""

    starts: np.ndarray
    neighbours: np.ndarray
    slots: np.ndarray


class Topology(NamedTuple):
    """On a grid an arc costs what the cell it enters does.

    Attributes:
        order: The nodes of an acyclic graph, so that every arc leads forward. Empty if there is a cycle.
        rank: Each node's place in `order`.
    """

    entering: Adjacency
    leaving: Adjacency
    order: np.ndarray
    rank: np.ndarray
    is_grid: bool

    @property
    def nodes(self) -> int:
        return len(self.entering.starts) - 1

    @property
    def is_acyclic(self) -> bool:
        return len(self.order) > 0


def _adjacency(nodes: int, owners: np.ndarray, neighbours: np.ndarray, slots: np.ndarray) -> Adjacency:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(nodes + 1))
    # Unsigned indices spare the kernels a test for negative ones.
    return Adjacency(*(x.astype(np.uint32) for x in (starts, neighbours[order], slots[order])))


def _topological_order(leaving: Adjacency) -> np.ndarray:
    """By Kahn's algorithm. Empty if there is a cycle."""
    starts, heads = leaving.starts.tolist(), leaving.neighbours.tolist()
    unmet = np.bincount(leaving.neighbours, minlength=len(starts) - 1).tolist()
    order = [node for node, count in enumerate(unmet) if not count]
    for node in order:
        for head in heads[starts[node] : starts[node + 1]]:
            unmet[head] -= 1
            if not unmet[head]:
                order.append(head)
    return np.array(order, np.uint32) if len(order) == len(unmet) else _NO_NODES


def local_order(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The nodes in an order that keeps neighbours close in memory, where the graph is too large to cache."""
    if nodes <= NODES_IN_CACHE:
        return np.arange(nodes)
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    links = csr_array((np.ones(len(edges)), tuple(edges.T.astype(np.int32))), shape=(nodes, nodes))
    return reverse_cuthill_mckee(links)


def pack_graph(nodes: int, edges: np.ndarray, directed: bool) -> tuple[np.ndarray, list[int]]:
    """The arrays of a topology end to end, and the numbers that part them. `edges` is (count, 2)."""
    # No route takes a self-loop. The searches try arcs from the last, so the first of equal edges wins.
    slots = (edges[:, 0] != edges[:, 1]).nonzero()[0][::-1]
    tails, heads = edges[slots].T
    if directed:
        leaving = _adjacency(nodes, tails, heads, slots)
        order = _topological_order(leaving)
        parts = [*_adjacency(nodes, heads, tails, slots), *leaving, order, np.argsort(order)]
    else:
        parts = [*_adjacency(nodes, edges[slots].ravel(), edges[slots, ::-1].ravel(), slots.repeat(2))]
    return np.concatenate(parts).astype(np.int32), [nodes, len(parts[1]), int(directed)]


def graph_topology(arcs: Tensor, numbers: list[int]) -> Topology:
    packed, (nodes, count, directed) = arcs.numpy().view(np.uint32), numbers[:3]
    entering = _unpacked(packed, nodes + 1, count)
    if not directed:
        return Topology(entering, entering, _NO_NODES, _NO_NODES, False)
    size = nodes + 1 + 2 * count
    leaving, sorting = _unpacked(packed[size:], nodes + 1, count), packed[2 * size :]
    return Topology(entering, leaving, sorting[:nodes], sorting[nodes:], False)


def _unpacked(part: np.ndarray, starts: int, count: int) -> Adjacency:
    return Adjacency(part[:starts], part[starts : starts + count], part[starts + count : starts + 2 * count])


@lru_cache(maxsize=32)
def grid_topology(height: int, width: int, neighbours: int) -> Topology:
    moves = np.array(_SIDES + _CORNERS if neighbours == 8 else _SIDES)
    cells = np.arange(height * width)
    rows, columns = cells[:, None] // width + moves[:, 0], cells[:, None] % width + moves[:, 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    owners = inside.nonzero()[0]
    entering = _adjacency(len(cells), owners, (rows * width + columns)[inside], owners)
    return Topology(entering, entering._replace(slots=entering.neighbours), _NO_NODES, _NO_NODES, True)

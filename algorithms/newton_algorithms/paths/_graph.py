"""Graphs: costs on edges."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from .._backends import kernels
from ._topology import UNREACHABLE, Topology, pack_arcs, unpack_arcs


class Graph:
    """A fixed set of edges with a source and a target. Costs come per call, in the order of `edges`.

    Args:
        edges: (tail, head) pairs of any hashable labels. Further items, such as a key, are ignored.
        source: The label of the first node of every path.
        target: The label of the last.
        directed: Whether an edge leads from tail to head only.
        nodes: Labels of nodes that may have no edge.
        costs: The edges' own costs, kept as `costs`. Ones by default.

    Attributes:
        edges: Edge i has cost `costs[..., i]` and is entry i of a path's mask.
        nodes: Every label.
        costs: The edges' own costs in float64, to solve with or to start learning from.

    Examples:
        >>> from newton_algorithms import shortest_path
        >>> graph = Graph([("a", "b"), ("b", "c"), ("a", "c")], "a", "c")
        >>> path = shortest_path(torch.tensor([1.0, 1.0, 3.0]), graph)
        >>> path, graph.route(path)
        (tensor([1., 1., 0.]), ['a', 'b', 'c'])
    """

    dims: ClassVar[int] = 1

    def __init__(
        self,
        edges: Iterable[Sequence[Hashable]],
        source: Hashable,
        target: Hashable,
        *,
        directed: bool = False,
        nodes: Iterable[Hashable] = (),
        costs: Any = None,
    ) -> None:
        self.edges = [tuple(edge.tolist() if isinstance(edge, Tensor) else edge) for edge in edges]
        if any(len(edge) < 2 for edge in self.edges):
            raise ValueError("every edge must be a (tail, head) pair")
        self.directed = directed
        labels = [label for edge in self.edges for label in edge[:2]]
        self.nodes = list(dict.fromkeys([*nodes, *labels]))
        self.costs = torch.as_tensor(
            np.ones(len(self.edges)) if costs is None else costs, dtype=torch.float64
        )
        self._numbers = {label: number for number, label in enumerate(self.nodes)}

        ends = np.array([self._numbers[label] for label in labels], np.int64).reshape(-1, 2)
        slots = (ends[:, 0] != ends[:, 1]).nonzero()[0]  # no shortest path takes a self-loop
        ends = ends[slots]
        if not directed:
            ends, slots = np.concatenate([ends, ends[:, ::-1]]), np.concatenate([slots, slots])
        self._arcs = torch.from_numpy(pack_arcs(len(self.nodes), ends[:, 0], ends[:, 1], slots))
        self._set_ends(source, target)
        self._operands(self.costs)  # checks their shape

    @classmethod
    def from_networkx(
        cls, g: Any, source: Hashable, target: Hashable, *, weight: str | None = "weight"
    ) -> Self:
        """Read any networkx graph or multigraph. Edges come in the order of `list(g.edges)`.

        `costs` holds each edge's attribute `weight`, or 1 where it has none.
        """
        if not hasattr(g, "is_directed"):
            raise TypeError(f"g must be a networkx graph; got {type(g).__name__}")
        costs = [float(attributes.get(weight, 1)) for *_, attributes in g.edges(data=True)]
        return cls(g.edges, source, target, directed=g.is_directed(), nodes=g.nodes, costs=costs)

    @classmethod
    def from_scipy(cls, adjacency: Any, source: int, target: int, *, directed: bool = True) -> Self:
        """Read a square scipy.sparse matrix, in which each stored entry (i, j) is an edge from i to j.

        Edges come in the order of `adjacency.tocoo()`, which for CSR, CSC and COO is that of
        `adjacency.data`. `costs` holds the entries.
        """
        if not hasattr(adjacency, "tocoo"):
            raise TypeError(f"adjacency must be a scipy.sparse matrix; got {type(adjacency).__name__}")
        if adjacency.ndim != 2 or adjacency.shape[0] != adjacency.shape[1]:
            raise ValueError(f"adjacency must be square; got shape {adjacency.shape}")
        entries = adjacency.tocoo()
        edges = zip(entries.row.tolist(), entries.col.tolist(), strict=True)
        nodes, costs = range(adjacency.shape[0]), entries.data.astype(np.float64)
        return cls(edges, source, target, directed=directed, nodes=nodes, costs=costs)

    def between(self, source: Hashable, target: Hashable) -> Self:
        """The same edges, not copied and in the same order, with other ends."""
        other = copy.copy(self)
        other._set_ends(source, target)
        return other

    def route(self, path: Tensor) -> list[Hashable]:
        """The nodes, from source to target, of one 0/1 mask over the edges."""
        if path.shape != (len(self.edges),):
            raise ValueError(f"path must have shape ({len(self.edges)},); got {tuple(path.shape)}")
        links: dict[Hashable, list[Hashable]] = {}
        marked = (path > 0.5).nonzero().flatten().tolist()
        for tail, head, *_ in (self.edges[slot] for slot in marked):
            links.setdefault(tail, []).append(head)
            if not self.directed:
                links.setdefault(head, []).append(tail)
        route = [self.source]
        for _ in marked:
            route += [node for node in links.pop(route[-1], []) if node in links or node == self.target][:1]
        if len(route) != len(marked) + 1 or route[-1] != self.target:
            raise ValueError(f"the marked edges are not one path from {self.source!r} to {self.target!r}")
        return route

    def mask(self, route: Iterable[Hashable]) -> Tensor:
        """The 0/1 mask over the edges of a sequence of nodes. Of parallel edges it marks the first."""
        starts, tails, slots = unpack_arcs(self._arcs.numpy(), len(self.nodes))
        mask = torch.zeros(len(self.edges))
        for tail, head in pairwise(route):
            u, v = self._number(tail), self._number(head)
            entering = slice(starts[v], starts[v + 1])
            matches = slots[entering][tails[entering] == u]
            if not len(matches):
                raise ValueError(f"no edge leads from {tail!r} to {head!r}")
            mask[int(matches.min())] = 1
        return mask

    def __repr__(self) -> str:
        size = f"{len(self.nodes)} nodes, {len(self.edges)} {'directed ' if self.directed else ''}edges"
        return f"Graph({size}, from {self.source!r} to {self.target!r})"

    def _number(self, label: Hashable) -> int:
        if not isinstance(label, Hashable) or label not in self._numbers:
            raise ValueError(f"unknown node {label!r}; the graph's first nodes are {self.nodes[:5]}")
        return self._numbers[label]

    def _set_ends(self, source: Hashable, target: Hashable) -> None:
        first, last = self._number(source), self._number(target)
        topology = Topology(*unpack_arcs(self._arcs.numpy(), len(self.nodes)), first, last, 0, False)
        ones = torch.ones(1, len(self.edges), dtype=torch.float32, device="cpu")
        fewest_moves = int(kernels("paths", "cpu")["dijkstra"](ones, ones.shape, topology)[1])
        if fewest_moves == UNREACHABLE:
            raise ValueError(f"the target {target!r} is unreachable from the source {source!r}")
        self.source, self.target = source, target
        self._layout = [len(self.nodes), first, last, fewest_moves]

    def _operands(self, costs: Tensor) -> tuple[Tensor, list[int]]:
        if costs.dim() == 0 or costs.shape[-1] != len(self.edges):
            raise ValueError(
                f"costs must have shape (..., {len(self.edges)}), one per edge; got {tuple(costs.shape)}"
            )
        return self._arcs, self._layout

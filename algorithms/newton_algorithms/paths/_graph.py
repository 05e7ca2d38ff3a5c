"""Graphs: costs on edges."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from .._backends import kernels
from ._edges import Weight, as_labels, networkx_costs, read_edges, scipy_edges
from ._masks import build_masks
from ._topology import Operands, graph_topology, local_order, pack_graph
from ._trips import join_ends, plan_trips

# One node's label, or a list, array or tensor with a label for each problem.
Ends = Hashable | list[Any] | np.ndarray | Tensor


class Graph:
    """A fixed set of edges, and the ends of paths over them. Costs come per call, in the order of `edges`.

    Args:
        edges: (tail, head) pairs of any hashable labels; further items, such as a key, are ignored. An array
            or a tensor of shape (2, edges) is an `edge_index`: a row of tails and a row of heads.
        source: Where the paths start, as for `between`. The ends may be left out until then.
        target: Where they end.
        directed: Whether an edge leads from tail to head only. By default only an `edge_index` is directed.
        nodes: Labels of nodes that may have no edge.
        costs: The edges' own costs, kept as `costs`. Ones by default.

    Attributes:
        edges: Edge i has cost `costs[..., i]` and is entry i of a path's mask.
        nodes: Every label.
        costs: The edges' own costs in float64, to solve with or to start learning from.
        is_acyclic: Whether the graph is directed and has no cycle, so that costs may be negative.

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
        edges: Iterable[Sequence[Hashable]] | np.ndarray | Tensor,
        source: Ends = None,
        target: Ends = None,
        *,
        directed: bool | None = None,
        nodes: Iterable[Hashable] = (),
        costs: Any = None,
    ) -> None:
        self.edges, is_index = read_edges(edges)
        self.directed = is_index if directed is None else directed
        labels = [label for edge in self.edges for label in edge[:2]]
        self.nodes = list(dict.fromkeys([*as_labels(nodes), *labels]))
        self.costs = torch.as_tensor(
            np.ones(len(self.edges)) if costs is None else costs, dtype=torch.float64
        )
        self._check_costs(self.costs)

        places = {label: place for place, label in enumerate(self.nodes)}
        pairs = np.array([places[label] for label in labels], np.int64).reshape(-1, 2)
        order = local_order(len(self.nodes), pairs)
        self._labels = [self.nodes[place] for place in order.tolist()]
        self._numbers = {label: number for number, label in enumerate(self._labels)}
        packed, self._sizes = pack_graph(len(self.nodes), np.argsort(order)[pairs], self.directed)
        self._arcs = torch.from_numpy(packed)
        self.is_acyclic = graph_topology(self._arcs, self._sizes).is_acyclic
        self._set_ends(source, target)

    @classmethod
    def from_networkx(
        cls, g: Any, source: Ends = None, target: Ends = None, *, weight: Weight = "weight"
    ) -> Self:
        """Read any networkx graph or multigraph. Edges come in the order of `list(g.edges)`.

        `costs` holds each edge's attribute `weight`, or 1 where it has none. As in networkx, `weight` may be
        a function of (tail, head, attributes), whose None closes the edge.
        """
        costs = networkx_costs(g, weight)
        return cls(g.edges, source, target, directed=g.is_directed(), nodes=g.nodes, costs=costs)

    @classmethod
    def from_scipy(
        cls, adjacency: Any, source: Ends = None, target: Ends = None, *, directed: bool = True
    ) -> Self:
        """Read a square scipy.sparse matrix, in which a stored entry (i, j) is an edge from i to j.

        As in scipy, repeated entries are summed, and with `directed=False` the entries (i, j) and (j, i) are
        one edge at the lower cost. Edges come in the order of their first entries in `adjacency.tocoo()`,
        which for CSR, CSC and COO is that of `adjacency.data`. `costs` holds their values.
        """
        edges, costs = scipy_edges(adjacency, directed)
        return cls(edges, source, target, directed=directed, nodes=range(adjacency.shape[0]), costs=costs)

    def between(self, source: Ends, target: Ends) -> Self:
        """The same edges, not copied and in the same order, with other ends.

        A list, an array or a tensor of labels gives each problem its own end. Anything else, a tuple
        included, is one label. Sources, targets and the batch axes of the costs broadcast together.

        Examples:
            >>> from newton_algorithms import shortest_path
            >>> line = Graph([(0, 1), (1, 2)])
            >>> shortest_path(torch.ones(2), line.between([0, 1], 2))
            tensor([[1., 1.],
                    [0., 1.]])
        """
        other = object.__new__(type(self))  # `copy.copy` takes as long as solving a small problem
        vars(other).update(vars(self))
        other._set_ends(source, target)
        return other

    def route(self, path: Tensor) -> list[Any]:
        """The nodes, from source to target, of a 0/1 mask over the edges. A batch gives nested lists."""
        ends, _, numbers = self._operands(path)
        pairs = np.array(numbers[-2:]) if ends is None else ends.numpy()
        batch = np.broadcast_shapes(path.shape[:-1], pairs.shape[:-1])
        return self._routes(
            np.broadcast_to((path.to_dense() > 0.5).numpy(force=True), (*batch, len(self.edges))),
            np.broadcast_to(pairs, (*batch, 2)),
        )

    def mask(self, route: Iterable[Hashable], *, costs: Tensor | None = None) -> Tensor:
        """The 0/1 mask over the edges of one sequence of nodes, as `masks` makes it."""
        return self.masks([route], costs=costs)[0]

    def masks(
        self, routes: Iterable[Iterable[Hashable]], *, sparse: bool = False, costs: Tensor | None = None
    ) -> Tensor:
        """Labels of shape (routes, edges), from sequences of nodes of any lengths.

        Args:
            routes: A node that follows itself is skipped, so a route may be padded with its last node.
            sparse: Whether to return a sparse COO tensor, whose size follows the routes' lengths.
            costs: Of parallel edges the cheapest is marked, by these or else by the graph's own costs.

        Examples:
            >>> Graph([(0, 1), (1, 2), (0, 2)]).masks([[0, 1, 2], [2, 0]])
            tensor([[1., 1., 0.],
                    [0., 0., 1.]])
        """
        numbered = [[self._number(node) for node in as_labels(route)] for route in as_labels(routes)]
        visits = np.array([node for route in numbered for node in route], np.int64)
        owners = np.repeat(np.arange(len(numbered)), [len(route) for route in numbered])
        moves = ((owners[1:] == owners[:-1]) & (visits[1:] != visits[:-1])).nonzero()[0]
        slots = self._cheapest_edges(visits[moves], visits[moves + 1], self.costs if costs is None else costs)
        if (slots < 0).any():
            move = moves[slots.argmin()]
            tail, head = self._labels[visits[move]], self._labels[visits[move + 1]]
            raise ValueError(f"no edge leads from {tail!r} to {head!r} in route {owners[move]}")
        shape = len(numbered), len(self.edges)
        return build_masks(owners[moves] * shape[1] + slots, shape, sparse=sparse)

    def __repr__(self) -> str:
        size = f"{len(self.nodes)} nodes, {len(self.edges)} {'directed ' if self.directed else ''}edges"
        if self._ends is not None:
            return f"Graph({size}, ends of shape {tuple(self._ends.shape[:-1])})"
        return f"Graph({size}, from {self.source!r} to {self.target!r})" if self._pair else f"Graph({size})"

    def _cheapest_edges(self, tails: np.ndarray, heads: np.ndarray, costs: Tensor) -> np.ndarray:
        """The edge for each move, or −1. Of equally cheap ones it is the first, as for the solver."""
        self._check_costs(costs)
        starts, neighbours, slots = graph_topology(self._arcs, self._sizes).entering
        first, last = starts[heads].astype(np.int64), starts[heads + 1].astype(np.int64)
        moves = np.repeat(np.arange(len(heads)), last - first)
        arcs = np.arange(len(moves)) + (last - np.cumsum(last - first))[moves]
        matches = neighbours[arcs] == tails[moves]
        moves, edges = moves[matches], slots[arcs[matches]].astype(np.int64)
        prices = costs.detach()[..., edges].double().numpy(force=True)
        order = np.lexsort((edges, prices.mean(tuple(range(prices.ndim - 1))), moves))
        found, best = np.unique(moves[order], return_index=True)
        chosen = np.full(len(heads), -1)
        chosen[found] = edges[order[best]]
        return chosen

    def _routes(self, marks: np.ndarray, pairs: np.ndarray) -> list[Any]:
        if marks.ndim > 1:
            return [self._routes(*problem) for problem in zip(marks, pairs, strict=True)]
        source, target = (self._labels[number] for number in pairs)
        links: dict[Hashable, list[Hashable]] = {}
        marked = marks.nonzero()[0].tolist()
        for tail, head, *_ in (self.edges[slot] for slot in marked):
            links.setdefault(tail, []).append(head)
            if not self.directed:
                links.setdefault(head, []).append(tail)
        route = [source]
        for _ in marked:
            route += [node for node in links.pop(route[-1], []) if node in links or node == target][:1]
        if len(route) != len(marked) + 1 or route[-1] != target:
            raise ValueError(f"the marked edges are not one path from {source!r} to {target!r}")
        return route

    def _number(self, label: Any, place: str = "") -> int:
        try:
            return self._numbers[label.item() if isinstance(label, Tensor) else label]
        except (KeyError, TypeError):
            hint = " A tuple is one label: pass several as a list." if isinstance(label, tuple) else ""
            raise ValueError(
                f"unknown node {label!r}{place}; the graph's first nodes are {self.nodes[:5]}.{hint}"
            ) from None

    def _end_numbers(self, name: str, labels: Any, index: tuple[int, ...] = ()) -> Any:
        if not isinstance(labels := as_labels(labels), list):
            return self._number(labels, f" at {name}{list(index)}" if index else "")
        try:
            return [self._numbers[label] for label in labels]
        except (KeyError, TypeError):  # they are nested, or tensors, or one is unknown
            pass
        return [self._end_numbers(name, label, (*index, place)) for place, label in enumerate(labels)]

    def _set_ends(self, source: Ends, target: Ends) -> None:
        self.source, self.target = source, target
        self._ends: Tensor | None = None
        self._pair: list[int] = []
        if source is None and target is None:
            return
        if source is None or target is None:
            raise ValueError("give both a source and a target, or neither")
        first, last = self._end_numbers("source", source), self._end_numbers("target", target)
        if isinstance(first, list) or isinstance(last, list):
            try:
                ends = join_ends(np.array(first, np.int64)[..., None], np.array(last, np.int64)[..., None])
            except ValueError as error:
                raise ValueError(f"sources and targets must broadcast together: {error}") from None
            self._ends = torch.from_numpy(ends)
            return
        self._pair = [first, last]
        ones = torch.ones(len(self.edges), dtype=torch.float32, device="cpu")
        if kernels("paths", "cpu")["dijkstra"](plan_trips(ones, *self._operands(ones)), (-1,))[1].item() < 0:
            raise ValueError(f"the target {target!r} is unreachable from the source {source!r}")

    def _check_costs(self, costs: Tensor) -> None:
        if costs.dim() == 0 or costs.shape[-1] != len(self.edges):
            raise ValueError(
                f"costs must have shape (..., {len(self.edges)}), one per edge; got {tuple(costs.shape)}"
            )

    def _operands(self, costs: Tensor) -> Operands:
        self._check_costs(costs)
        if self._ends is None and not self._pair:
            raise ValueError("the graph has no ends; give it some with graph.between(source, target)")
        return Operands(self._ends, self._arcs, self._sizes + self._pair)

"""Reads edges and their costs from arrays, networkx and scipy."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

Edge = tuple[Hashable, ...]
Weight = str | Callable[[Any, Any, Any], float | None] | None


def as_labels(items: Any) -> Any:
    """The Python values in an array or a tensor, which would not hash as they do."""
    return items.tolist() if isinstance(items, Tensor | np.ndarray) else items


def read_edges(edges: Iterable[Any]) -> tuple[list[Edge], bool]:
    """The edges as tuples, and whether they came as an `edge_index`: a row of tails and a row of heads."""
    rows = list(edges) if not isinstance(edges, Tensor | np.ndarray) or len(edges) == 2 else edges.tolist()
    is_index = False
    if len(rows) == 2 and all(isinstance(row, Tensor | np.ndarray) and row.ndim == 1 for row in rows):
        if len(rows[0]) == len(rows[1]) == 2:
            raise ValueError(
                "a 2×2 array may be two (tail, head) pairs or an edge_index; pass edges.tolist() for the "
                "first, or edges.T.tolist() and directed=True for the second"
            )
        is_index = True
    elif len(rows) == 2:  # lists that are longer than an edge with its key
        is_index = all(
            isinstance(row, list) and len(row) > 3 and not isinstance(row[-1], dict) for row in rows
        )
    rows = [as_labels(row) for row in rows]
    if is_index:
        if len(rows[0]) != len(rows[1]):
            raise ValueError(
                f"an edge_index needs a head for each tail; got {len(rows[0])} and {len(rows[1])}"
            )
        rows = list(zip(*rows, strict=True))
    pairs = [tuple(row) if isinstance(row, Iterable) else () for row in rows]
    if any(len(edge) < 2 for edge in pairs):
        raise ValueError("every edge must be a (tail, head) pair")
    if pairs and isinstance(pairs[0][0], Tensor):  # as `zip(*edge_index)` gives
        pairs = [tuple(map(as_labels, edge)) for edge in pairs]
    return pairs, is_index


def networkx_costs(g: Any, weight: Weight) -> list[float]:
    """The cost of each of `g.edges`, with `weight` read as networkx's own shortest paths read it."""
    if not hasattr(g, "is_directed"):
        raise TypeError(f"g must be a networkx graph; got {type(g).__name__}")
    attributes = [edge[-1] for edge in g.edges(data=True)]
    if callable(weight):
        costs = [
            weight(tail, head, {key[0]: own} if key else own)
            for (tail, head, *key), own in zip(g.edges, attributes, strict=True)
        ]
        return [math.inf if cost is None else float(cost) for cost in costs]
    if weight not in (None, "weight") and attributes and not any(weight in own for own in attributes):
        known = sorted({str(name) for own in attributes for name in own})
        raise ValueError(f"no edge has the attribute {weight!r}; the edges have {known}")
    return [float(own.get(weight, 1)) for own in attributes]


def scipy_edges(adjacency: Any, directed: bool) -> tuple[list[Edge], np.ndarray]:
    """Edges and costs as scipy's own shortest paths see them, in the order of their first entries."""
    if not hasattr(adjacency, "tocoo"):
        raise TypeError(f"adjacency must be a scipy.sparse matrix; got {type(adjacency).__name__}")
    if adjacency.ndim != 2 or adjacency.shape[0] != adjacency.shape[1]:
        raise ValueError(f"adjacency must be square; got shape {adjacency.shape}")
    entries = adjacency.tocoo()
    pairs = np.stack([entries.row, entries.col], 1).astype(np.int64)
    digits = np.array([adjacency.shape[0], 1])
    pairs, costs = _merge(pairs, entries.data.astype(np.float64), pairs @ digits, np.add)
    if not directed:
        pairs, costs = _merge(pairs, costs, np.sort(pairs, 1) @ digits, np.minimum)
    return list(map(tuple, pairs.tolist())), costs


def _merge(
    pairs: np.ndarray, costs: np.ndarray, keys: np.ndarray, combine: np.ufunc
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the first pair of each key, with the costs of all its pairs combined."""
    order = np.argsort(keys, kind="stable")
    starts = np.diff(keys[order], prepend=-1).nonzero()[0]
    firsts = order[starts]
    return pairs[np.sort(firsts)], combine.reduceat(costs[order], starts)[np.argsort(firsts)]

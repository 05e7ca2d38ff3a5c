"""Which wires a sorting network compares."""

import functools

import numpy as np
import torch
from torch import Tensor

NETWORKS = ("odd_even", "bitonic")


def _stages(n: int) -> int:
    stages = 0
    while 2**stages < n:  # torch.compile cannot follow int.bit_length
        stages += 1
    return stages


def depth(network: str, n: int) -> int:
    return n if network == "odd_even" else _stages(n) * (_stages(n) + 1) // 2


def partners(network: str, n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each wire's partner in each layer, and the shortest list that uses this comparator, both (layers, n).

    Every comparator leaves its minimum on the lower wire, so a shorter list's network is the part of this
    one that it uses. A wire that rests has a partner outside the list, or itself.
    """
    wires = torch.arange(n, device=device)
    if network == "odd_even":
        idle_below = wires[:, None]
        partner = (((wires + idle_below) ^ 1) - idle_below).clamp(min=0)
    else:
        # A stage mirrors each block onto itself, then halves it again and again.
        layers = [
            (2**k >> step if step else 2 ** (k + 1) - 1, 2**k)
            for k in range(_stages(n))
            for step in range(k + 1)
        ]
        flips, idle_below = torch.tensor(layers, dtype=torch.long, device=device).view(-1, 2).split(1, 1)
        partner = wires ^ flips
    return partner, partner.maximum(wires).maximum(idle_below) + 1


@functools.lru_cache(maxsize=32)
def comparator_table(network: str, n: int) -> np.ndarray:
    """Each comparator's two wires, the shortest list that uses it, and the range of inputs that reach it."""
    partner, needs = (table.numpy() for table in partners(network, n, torch.device("cpu")))
    wires = np.arange(n)
    first, stop = wires.copy(), wires + 1
    rows = [np.empty((0, 5), np.uint32)]
    for others, lengths in zip(partner, needs, strict=True):
        low = wires[(wires < others) & (others < n)]
        high = others[low]
        first[low] = first[high] = np.minimum(first[low], first[high])
        stop[low] = stop[high] = np.maximum(stop[low], stop[high])
        rows.append(np.stack([low, high, lengths[low], first[low], stop[low]], 1).astype(np.uint32))
    return np.concatenate(rows)

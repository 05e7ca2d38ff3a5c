"""Which wires a sorting network compares."""

import functools

import numpy as np
import torch
from torch import Tensor


def bitonic_stages(n: int) -> int:
    stages = 1
    while 2**stages < n:  # torch.compile cannot follow int.bit_length
        stages += 1
    return stages


def partners(network: str, wires: Tensor) -> tuple[Tensor, Tensor]:
    """Each wire's partner in each layer, and the longest list that leaves them idle; both (layers, n).

    Every comparator puts its minimum on the lower wire, so a shorter list's network is the part of this one
    that it uses. A wire that always rests has a partner past the end, or itself.
    """
    if network == "odd_even":
        too_short = wires.unsqueeze(1)
        partner = (((wires + too_short) ^ 1) - too_short).relu_()
    else:
        # A stage mirrors each block onto itself, then halves it again and again.
        stages = bitonic_stages(len(wires))
        stage, step = torch.tril_indices(stages, stages, device=wires.device).unsqueeze(2)
        too_short = 2**stage
        flips = torch.where(step == 0, 2 * too_short - 1, too_short >> step)
        partner = wires ^ flips
    return partner, partner.maximum(wires).maximum(too_short)


@functools.lru_cache(maxsize=32)
def comparator_table(network: str, n: int) -> np.ndarray:
    """Each comparator's two wires, the longest list that skips it, and the range of inputs that reach it."""
    wires = np.arange(n)
    partner, too_short = (table.numpy() for table in partners(network, torch.from_numpy(wires)))
    first, stop = wires.copy(), wires + 1
    rows = []
    for others, lengths in zip(partner, too_short, strict=True):
        low = wires[(wires < others) & (others < n)]
        high = others[low]
        first[low] = first[high] = np.minimum(first[low], first[high])
        stop[low] = stop[high] = np.maximum(stop[low], stop[high])
        rows.append(np.stack([low, high, lengths[low], first[low], stop[low]], 1).astype(np.uint32))
    return np.concatenate(rows)

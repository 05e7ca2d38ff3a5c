"""Two priority queues of nodes. Their keys are the bits of non-negative floats, which order alike and faster.

Grids use the binary heap, whose way of breaking ties decides the benchmark's labels. Graphs use the
tournament tree, which can lower a key, and whose loop has a fixed length and so no branch to mispredict.
"""

import numpy as np
from numba import uint64

from newton_losses._core.launcher import helper, inline
from newton_losses._core.simd import Array

EMPTY = np.iinfo(np.int64).max


@inline
def set_leaf(keys: Array, owners: Array, place: int, key: int, owner: int) -> None:
    """Change a leaf of a tree in which every parent holds the lesser of its children, and 1 is the root."""
    one, winner = uint64(1), np.int64(owner)
    keys[place], owners[place] = key, winner
    while place > one:
        rival = keys[place ^ one]
        loses = (rival - key) >> 63  # all ones or all zeros
        winner ^= (np.int64(owners[place ^ one]) ^ winner) & loses
        key += (rival - key) & loses
        place >>= one
        keys[place], owners[place] = key, winner


@helper
def double_tree(keys: Array, owners: Array, leaves: int) -> None:
    """Add a level. Leaf i moves from place `leaves + i` to `2 * leaves + i`, and the new leaves are empty."""
    for leaf in range(leaves, 2 * leaves):
        keys[leaves + leaf], owners[leaves + leaf], keys[2 * leaves + leaf] = keys[leaf], owners[leaf], EMPTY
    for place in range(2 * leaves - 1, 0, -1):
        child = 2 * place + (keys[2 * place + 1] < keys[2 * place])
        keys[place], owners[place] = keys[child], owners[child]


@inline
def push(keys: Array, owners: Array, place: int, key: int, owner: int) -> None:
    """Add to a binary heap that starts at index 1, with sentinels before it and below its leaves."""
    keys[place + place] = keys[place + place + uint64(1)] = EMPTY
    while key < keys[place >> uint64(1)]:
        parent = place >> uint64(1)
        keys[place], owners[place] = keys[parent], owners[parent]
        place = parent
    keys[place], owners[place] = key, owner


@inline
def pop(keys: Array, owners: Array, size: int) -> int:
    least, key, owner, place = uint64(owners[1]), keys[size], owners[size], uint64(1)
    while True:
        child = place + place
        child += uint64(keys[child + uint64(1)] < keys[child])
        if keys[child] >= key:
            break
        keys[place], owners[place] = keys[child], owners[child]
        place = child
    keys[place], owners[place] = key, owner
    keys[size] = EMPTY
    return least

"""The shape of the blocks that a program works on."""

from typing import NamedTuple

LONGEST_LIST = 128
# One program walks along a Laplace list, which suits a longer one no better than torch's operations do.
LONGEST_WALK = 2**18
_WARP = 32
_COLUMNS = 8  # each thread holds one number of each. Float64 Hessians then fill its registers


class Block(NamedTuple):
    """Some columns, for each of some tasks, on all wires. A task belongs to one list."""

    columns: int
    tasks: int
    wires: int

    @property
    def warps(self) -> int:
        return max(1, self.wires // _WARP)

    def parts(self, columns: int) -> int:
        """How many tasks take this many columns of one list."""
        return -(-columns // self.columns)


def width(n: int) -> int:
    """The number of wires for lists of n. Each width has its own compiled kernels."""
    return max(8, 1 << (n - 1).bit_length())


def choose_block(n: int, *, one_column: bool = False) -> Block:
    """Short lists share a warp, within which wires are exchanged with no barrier."""
    return Block(1 if one_column else _COLUMNS, max(1, _WARP // width(n)), width(n))


def choose_tile(n: int) -> int:
    """How many items of a list a program takes at a time. Each size has its own compiled kernels."""
    return _WARP if n <= 64 else 256 if n <= 1024 else 1024


def tile_options(tile: int) -> dict[str, int]:
    return {"TILE": tile, "num_warps": min(tile // _WARP, 16)}

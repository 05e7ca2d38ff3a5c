"""Synthetic maps of the Warcraft data's form: patches of five terrains, drawn with noisy sprites."""

from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from newton_algorithms import shortest_path

from .data import TILE, Maps, Split

_VERSION = "1"  # raise it whenever the maps change, so that old and new results are never mixed
_COUNTS = {"train": 10_000, "validation": 1000, "test": 1000}

# Grass, dirt, forest, water, rock. Each dear terrain is coloured much like a cheap one.
_COSTS = torch.tensor([0.8, 1.2, 5.3, 7.7, 9.2], dtype=torch.float64, device="cpu")
_COLOURS = torch.tensor(
    [[96.0, 136, 72], [140, 116, 84], [80, 120, 68], [76, 116, 124], [128, 116, 100]], device="cpu"
)
_CELLS_PER_PATCH = 2.5
_SPRITES, _TILES_PER_SPRITE = 2, 1024
_TEXTURE, _LIGHTING, _TINT, _GRAIN = 20.0, 0.15, 6.0, 22.0


@lru_cache(maxsize=1)
def synthetic_terrain(size: int) -> Maps:
    """The same maps on every call. The splits share their sprites, but no noisy tile."""
    generator = torch.Generator().manual_seed(0)
    textures = torch.randn(len(_COSTS) * _SPRITES, 1, TILE // 2, TILE // 2, generator=generator)
    textures = interpolate(textures, size=TILE).view(len(_COSTS), _SPRITES, TILE, TILE, 1)
    sprites = _COLOURS[:, None, None, None] + _TEXTURE * textures
    splits = {name: _split(sprites, count, size, generator) for name, count in _COUNTS.items()}
    return Maps("synthetic terrain", _VERSION, splits)


def _split(sprites: Tensor, count: int, size: int, generator: torch.Generator) -> Split:
    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    clean = sprites.flatten(0, 1).repeat_interleave(_TILES_PER_SPRITE, 0)
    lit = clean * (1 + _LIGHTING * noise(len(clean), 1, 1, 1)) + _TINT * noise(len(clean), 1, 1, 3)
    bank = (lit + _GRAIN * noise(*clean.shape)).clamp(0, 255).to(torch.uint8)

    # Each terrain has a smooth random field, and a cell belongs to the highest.
    coarse = round(size / _CELLS_PER_PATCH) + 1
    fields = noise(count, len(_COSTS), coarse, coarse).split(500)
    kinds = torch.cat(
        [interpolate(part, size=size, mode="bilinear", align_corners=True).max(1).indices for part in fields]
    )
    per_kind = _SPRITES * _TILES_PER_SPRITE
    choices = kinds.int() * per_kind + torch.randint(
        per_kind, kinds.shape, generator=generator, dtype=torch.int32
    )
    costs = _COSTS[kinds]
    return Split(partial(_tiles, bank, choices), costs, shortest_path(costs).bool())


def _tiles(bank: Tensor, choices: Tensor, indices: Tensor) -> Tensor:
    chosen = choices[indices]
    return bank.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)

"""Reads the Warcraft maps of Vlastelica et al. (2020), doi:10.17617/3.YJCQ5S."""

import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .data import TILE, Maps, Split

_ARCHIVE_FOLDER = "warcraft_shortest_path_oneskin"
_PREFIXES = {"train": "train", "validation": "val", "test": "test"}


def read_warcraft(root: Path, size: int) -> Maps:
    """`root` is where the archive was unpacked, the folder it unpacks to, or one size's folder."""
    root, name = root.expanduser(), f"{size}x{size}"
    if not root.is_dir():
        raise FileNotFoundError(
            f"{root} is not a folder; give the one where warcraft_maps.tar.gz is unpacked"
        )
    folders = (root / _ARCHIVE_FOLDER / name, root / name, root)
    folder = next((folder for folder in folders if any(folder.glob("*_maps*.npy"))), None)
    if folder is None:
        raise FileNotFoundError(f"{root} holds no {name}/train_maps.npy; check --data and --size")
    splits = {split: _read_split(folder, prefix, size) for split, prefix in _PREFIXES.items()}
    checksum = 0
    for split in splits.values():
        for part in (split.costs, split.paths, split.tiles(torch.tensor([0, len(split.paths) - 1]))):
            checksum = zlib.crc32(part.numpy().tobytes(), checksum)
    return Maps("Warcraft maps", f"{checksum:08x}", splits)


def _read_split(folder: Path, prefix: str, size: int) -> Split:
    stems = [folder / f"{prefix}_{kind}" for kind in ("maps", "vertex_weights", "shortest_paths")]
    images = _open_parts(stems[0], (TILE * size, TILE * size, 3))
    weights, paths = (np.concatenate(_open_parts(stem, (size, size))) for stem in stems[1:])
    counts = [sum(map(len, images)), len(weights), len(paths)]
    if min(counts) == 0 or len(set(counts)) > 1:
        raise ValueError(
            f"{folder / prefix}_*: expected equally many maps, weights and paths; found {counts}"
        )
    if any(part.dtype != np.uint8 for part in images):
        raise ValueError(f"{stems[0]}: pixels must be uint8, from 0 to 255")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"{stems[1]}: weights must be finite and not negative")
    if not np.isin(paths, (0, 1)).all() or not (paths[:, 0, 0].all() and paths[:, -1, -1].all()):
        raise ValueError(f"{stems[2]}: paths must be 0/1 masks from the top left to the bottom right")
    return Split(
        partial(_tiles, images), torch.from_numpy(_as_written(weights)), torch.from_numpy(paths != 0)
    )


def _open_parts(stem: Path, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Memory-map `stem.npy`, or else `stem_part0.npy`, `stem_part1.npy` and so on."""
    files = [stem.with_suffix(".npy")]
    if not files[0].exists() and (count := len(list(stem.parent.glob(f"{stem.name}_part*.npy")))):
        files = [stem.with_name(f"{stem.name}_part{index}.npy") for index in range(max(count, 2))]
    parts: list[np.ndarray] = []
    for file in files:
        try:
            parts.append(np.lib.format.open_memmap(file, mode="r"))
        except (ValueError, EOFError) as error:
            raise ValueError(f"{file} is not a whole .npy file: {error}") from error
        if parts[-1].shape[1:] != shape:
            raise ValueError(f"{file} has shape {parts[-1].shape}; --size asks for (N, {str(shape)[1:]}")
    return parts


def _as_written(weights: np.ndarray) -> np.ndarray:
    """Undo float16's rounding of costs such as 0.8, which would break ties between equally cheap paths."""
    stored = weights.astype(np.float64)
    rounded = stored.round(1)
    return rounded if np.array_equal(rounded.astype(np.float16), stored.astype(np.float16)) else stored


def _tiles(parts: list[np.ndarray], indices: Tensor) -> Tensor:
    size, positions = parts[0].shape[1] // TILE, indices.numpy()
    tiles = np.empty((len(positions), size, size, TILE, TILE, 3), np.uint8)
    for part in parts:
        inside = (positions >= 0) & (positions < len(part))
        tiles[inside] = part[positions[inside]].reshape(-1, size, TILE, size, TILE, 3).swapaxes(2, 3)
        positions = positions - len(part)
    return torch.from_numpy(tiles)

"""Reads and downloads MNIST (LeCun, Cortes and Burges)."""

import gzip
import hashlib
import math
import os
import struct
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch

from ..storage import atomic_write

_MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"

# Of the uncompressed bytes, which are the same on every mirror.
CHECKSUMS = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


def read_mnist(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test images and labels."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; --data takes a folder of MNIST's files, or mnist")
    parts = []
    for part in ("train", "t10k"):
        images = _read_idx(_find(folder, f"{part}-images-idx3-ubyte"), 3)
        labels = _read_idx(_find(folder, f"{part}-labels-idx1-ubyte"), 1)
        if len(images) != len(labels) or len(labels) < 2:
            raise ValueError(f"{folder} has {len(images)} {part} images and {len(labels)} labels")
        if images.shape[1:] != (28, 28) or labels.max() > 9:
            raise ValueError(f"the {part} files in {folder} must hold 28×28 images with labels from 0 to 9")
        parts.append((images, labels))
    return parts


def _find(folder: Path, name: str) -> Path:
    """Archives also spell it `images.idx3`, unpack it into a folder of its own name, or keep it in raw/."""
    pattern = name.replace("-idx", "[-.]idx")
    for place in ("", f"{pattern}/", "raw/", "MNIST/raw/"):
        for suffix in ("", ".gz"):
            for path in sorted(folder.glob(place + pattern + suffix)):
                if path.is_file():
                    return path
    raise FileNotFoundError(f"{folder} has neither {name} nor {name}.gz")


def _decompressed(content: bytes, origin: object) -> bytes:
    try:  # by content, since browsers unpack a download and keep its name
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{origin} is a damaged gzip file: {error}") from error


def _read_idx(path: Path, axes: int) -> np.ndarray:
    content, header = _decompressed(path.read_bytes(), path), 4 + 4 * axes
    if len(content) < header or content[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = struct.unpack(f">{axes}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise ValueError(f"{path} holds {len(content) - header} values, but its header says {shape}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def download_mnist() -> Path:
    """Fetch what torch's cache folder lacks or holds damaged, and return the folder."""
    folder = Path(torch.hub.get_dir()) / "newton-losses" / "mnist"
    mirror = os.environ.get("NEWTON_LOSSES_MNIST_URL", _MIRROR).rstrip("/")
    for name, checksum in CHECKSUMS.items():
        path, url = folder / name, f"{mirror}/{name}.gz"
        if path.exists() and _md5(path.read_bytes()) == checksum:
            continue
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = _decompressed(response.read(), url)
        except (OSError, HTTPException) as error:
            raise OSError(
                f"could not download {url} ({error}); pass a folder of the files to --data"
            ) from error
        if _md5(content) != checksum:
            raise ValueError(f"{url} does not have MNIST's checksum")
        with atomic_write(path) as file:
            file.write(content)
    return folder


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()

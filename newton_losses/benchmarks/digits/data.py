"""Digits in three disjoint splits, from scikit-learn or from MNIST's files."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .mnist import download_mnist, read_mnist

Split = tuple[Tensor, Tensor]

# MNIST's 60,000 training digits are published as 55,000 and 5,000.
_VALIDATION_SHARE = 12


@dataclass(frozen=True)
class Digits:
    """Square images in [0, 1] and their labels, for "train", "validation" and "test"."""

    name: str
    splits: dict[str, Split]
    checksum: int


@lru_cache(maxsize=1)
def load_digits(source: str | None = None) -> Digits:
    """None for scikit-learn's 8×8 digits, "mnist" to download MNIST, or a folder of its IDX files."""
    if source is None:
        from sklearn.datasets import load_digits as bundled

        pixels, labels = bundled(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        images, labels = pixels.reshape(-1, 8, 8)[order], labels[order]
        name, brightest = "scikit-learn digits", 16
        parts = list(zip(np.split(images, [1200, 1450]), np.split(labels, [1200, 1450]), strict=True))
    else:
        folder = download_mnist() if source == "mnist" else Path(source).expanduser()
        (images, labels), test = read_mnist(folder)
        cut = len(labels) - max(1, len(labels) // _VALIDATION_SHARE)
        name, brightest = "MNIST", 255
        parts = [(images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test]
    checksum, splits = 0, {}
    for split, (images, labels) in zip(("train", "validation", "test"), parts, strict=True):
        checksum = zlib.crc32(images.astype(np.uint8).tobytes() + labels.astype(np.uint8).tobytes(), checksum)
        splits[split] = torch.tensor(images, dtype=torch.float32).div_(brightest), torch.tensor(labels).long()
    return Digits(name, splits, checksum)

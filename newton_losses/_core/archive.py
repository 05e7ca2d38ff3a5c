"""Reads what `torch.save` wrote, and notices damage."""

import io
import zipfile
from typing import Any

import torch


def load_verified(stored: bytes) -> Any:
    """Raises `zipfile.BadZipFile` for a wrong checksum. torch writes one for each record, but reads none."""
    if record := zipfile.ZipFile(io.BytesIO(stored)).testzip():
        raise zipfile.BadZipFile(f"wrong checksum for {record}")
    return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)

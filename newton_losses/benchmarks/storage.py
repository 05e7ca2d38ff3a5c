"""Result files and checkpoints: versioned, and never seen half written."""

import json
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch

from .task import Run

FORMAT_VERSION = 1


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once all is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checked(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError(f"{path} was not written by newton-losses")
    if content["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {content['format_version']}; upgrade newton-losses to read it")
    return content


def save_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(
            json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False).encode()
        )


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **content}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return _checked(torch.load(path, map_location="cpu", weights_only=True), path)
    except (RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or was not written by newton-losses") from error


def load_runs(path: Path) -> list[Run]:
    """The runs in a result file, or none if it does not exist yet."""
    if not path.exists():
        return []
    try:
        return [Run(**run) for run in _checked(json.loads(path.read_bytes()), path)["runs"]]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a result file of newton-losses; move it, or choose another --out"
        ) from error


def add_runs(path: Path, runs: Iterable[Run]) -> None:
    """Add to a result file. An earlier run stays, unless a new one has the same settings."""
    by_key = {run.key: run for run in [*load_runs(path), *runs]}
    save_json(path, {"runs": [asdict(run) for run in by_key.values()]})

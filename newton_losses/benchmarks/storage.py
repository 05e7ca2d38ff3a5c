"""Result files and checkpoints: versioned, checked when read, and never seen half written."""

import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock

from .._core.archive import load_verified
from .task import Run

_JSON_FORMAT = 1
_CHECKPOINT_FORMAT = 2  # format 2 scales a ranker's features by their quantiles


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once all is on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def save_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def folder_lock(folder: Path) -> FileLock:
    """Hold this between reading a file of the folder and writing it back."""
    return FileLock(folder / ".lock")


def _checked(content: Any, path: Path, latest: int) -> dict[str, Any]:
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError(f"{path} was not written by newton-losses")
    if content["format_version"] not in range(1, latest + 1):
        raise ValueError(f"{path} has format {content['format_version']}; upgrade newton-losses to read it")
    return content


def save_json(path: Path, content: dict[str, Any]) -> None:
    save_bytes(
        path, json.dumps({"format_version": _JSON_FORMAT, **content}, indent=1, allow_nan=False).encode()
    )


def checkpoint_bytes(content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()  # torch would report a full disk as a failed assertion
    torch.save({"format_version": _CHECKPOINT_FORMAT, **content}, buffer)
    return buffer.getvalue()


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    save_bytes(path, checkpoint_bytes(content))


def load_checkpoint(path: Path) -> dict[str, Any]:
    stored = path.read_bytes()
    try:
        content = load_verified(stored)
    except MemoryError:
        raise
    except Exception as error:  # what a damaged archive raises depends on where it is damaged
        raise ValueError(
            f"{path} is damaged or cut short, or was not written by newton-losses; "
            "restore it from a copy, or remove it and train again"
        ) from error
    return _checked(content, path, _CHECKPOINT_FORMAT)


def load_runs(path: Path) -> list[Run]:
    """The runs in a result file, or none if it does not exist yet."""
    if not path.exists():
        return []
    try:
        return [Run(**run) for run in _checked(json.loads(path.read_bytes()), path, _JSON_FORMAT)["runs"]]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a result file of newton-losses; move it, or choose another --out"
        ) from error


def save_runs(path: Path, runs: Iterable[Run]) -> None:
    save_json(path, {"runs": [asdict(run) for run in runs]})


def add_runs(path: Path, runs: Iterable[Run]) -> None:
    """Add to a result file. An earlier run stays, unless a new one has the same settings."""
    with folder_lock(path.parent):
        by_key = {run.key: run for run in [*load_runs(path), *runs]}
        save_runs(path, by_key.values())

"""Reads SVMlight and LETOR files, with `qid:` fields or a `.query` file of group sizes."""

import bz2
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_LINES_AT_ONCE = 2000  # scikit-learn's time for `qid:` fields grows with the square of this


@dataclass(frozen=True)
class Documents:
    """The rows of a file. Column j is the feature that the file numbers j."""

    path: Path
    features: Any
    labels: np.ndarray
    query_ids: np.ndarray | None

    def queries(self) -> list[np.ndarray]:
        """The rows of each query that has an order to learn: its labels are not all equal."""
        if self.query_ids is None:
            raise ValueError(
                f"{self.path} has no qid: fields, and there is no {_query_paths(self.path)[0].name} "
                "beside it with the number of rows in each query"
            )
        if (lowest := self.labels.min()) < 0:
            raise ValueError(f"{self.path} has the label {lowest:g}; relevance must be at least 0")
        order = self.query_ids.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self.query_ids[order])) + 1)
        return [rows for rows in groups if np.ptp(self.labels[rows]) > 0]


def read_documents(path: Path) -> Documents:
    lines, parts = _lines(path), []
    while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
        parts.append(_parse(path, chunk))
    if not parts:
        raise ValueError(f"{path} holds no rows")
    matrices, labels, ids = zip(*parts, strict=True)
    width = max(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], width)
    features, query_ids = sparse.vstack(matrices, format="csr"), np.concatenate(ids)
    rows = features.shape[0]
    if 0 < len(query_ids) < rows:
        raise ValueError(f"{path} has a qid: field in only {len(query_ids)} of its {rows} rows")
    return Documents(
        path, features, np.concatenate(labels), query_ids if len(query_ids) else _ids(path, rows)
    )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold data, without their comments."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(
            path, "rt", encoding="utf-8-sig", errors="replace"
        ) as file:
            for number, line in enumerate(file, 1):
                if data := line.partition("#")[0].strip():
                    yield number, data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _parse(path: Path, lines: list[tuple[int, str]]) -> tuple[Any, np.ndarray, np.ndarray]:
    text = io.BytesIO("\n".join(line for _, line in lines).encode())
    try:
        # Guessing the first index file by file could shift a test file's columns.
        features, labels, ids = load_svmlight_file(text, dtype=np.float32, zero_based=True, query_id=True)
        if not (np.isfinite(features.data).all() and np.isfinite(labels).all()):
            raise ValueError("a number is missing or infinite")
    except (ValueError, OverflowError) as error:
        if len(lines) > 1:
            for line in lines:
                _parse(path, [line])
        number, start = lines[0][0], lines[0][1][:40]
        raise ValueError(
            f"{path}, line {number}, is not UTF-8 text like 'label qid:1 index:value ...': {start!r} "
            f"({str(error)[:80]})"
        ) from error
    return features, labels, ids


def _query_paths(path: Path) -> list[Path]:
    packed = path.suffix.lower() in _OPENERS
    names = [f"{path.stem}.query", f"{path.stem}.query{path.suffix}"] if packed else []
    return [path.with_name(name) for name in (*names, f"{path.name}.query")]


def _ids(path: Path, rows: int) -> np.ndarray | None:
    """Each row's query, from the file of group sizes if there is one."""
    source = next(filter(Path.exists, _query_paths(path)), None)
    if source is None:
        return None
    sizes = []
    for number, line in _lines(source):
        if not line.isdecimal():
            raise ValueError(f"{source}, line {number}, is not a number of rows: {line[:40]!r}")
        sizes.append(int(line))
    if sum(sizes) != rows:
        raise ValueError(f"the sizes in {source} add up to {sum(sizes)}, but {path} has {rows} rows")
    return np.repeat(np.arange(len(sizes)), sizes)

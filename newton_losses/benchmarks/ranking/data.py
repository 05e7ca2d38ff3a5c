"""Reads SVMlight and LETOR files, with `qid:` fields or a file of group sizes beside them."""

import bz2
import gzip
import lzma
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from .rows import parse_row

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_GROUP_SUFFIXES = (".query", ".group")  # LightGBM's and XGBoost's


@dataclass(frozen=True)
class Documents:
    """The rows of a file. Column j of the sparse float64 `features` is the one that the file numbers j."""

    path: Path
    features: Any
    labels: np.ndarray
    query_ids: np.ndarray | None

    @cached_property
    def numbers(self) -> np.ndarray:
        """The feature numbers that occur, in rising order."""
        return np.unique(self.features.indices).astype(np.int64)

    def queries(self) -> list[np.ndarray]:
        """The rows of each query that has an order to learn: its labels are not all equal."""
        if self.query_ids is None:
            names = " or ".join(path.name for path in _group_paths(self.path)[: len(_GROUP_SUFFIXES)])
            raise ValueError(
                f"{self.path} has no qid: fields, and there is no {names} "
                "beside it with the number of rows in each query"
            )
        if (lowest := self.labels.min()) < 0:
            raise ValueError(f"{self.path} has the label {lowest:g}; relevance must be at least 0")
        order = self.query_ids.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self.query_ids[order])) + 1)
        return [rows for rows in groups if np.ptp(self.labels[rows]) > 0]


def checksum(*arrays: Any) -> int:
    return zlib.crc32(np.array([zlib.crc32(np.ascontiguousarray(x).data) for x in arrays]).data)


def read_documents(path: Path) -> Documents:
    """A missing value is read as 0, like a feature that is left out, and infinity as the largest float."""
    labels, numbers, values, ends = array("d"), array("q"), array("d"), array("q", [0])
    queries = []
    for line_number, line in _lines(path):
        try:
            row = parse_row(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        labels.append(row.label)
        numbers.fromlist(row.numbers)
        values.fromlist(row.values)
        ends.append(len(values))
        if row.query is not None:
            queries.append(row.query)
    if not labels:
        raise ValueError(f"{path} holds no rows")
    if 0 < len(queries) < len(labels):
        raise ValueError(f"{path} has a qid: field in only {len(queries)} of its {len(labels)} rows")
    columns = np.asarray(numbers)
    shape = (len(labels), int(columns.max(initial=0)) + 1)
    features = sparse.csr_array((np.nan_to_num(values, copy=False), columns, np.asarray(ends)), shape)
    features.sort_indices()
    query_ids = _named_queries(queries) if queries else _grouped_queries(path, len(labels))
    return Documents(path, features, np.asarray(labels), query_ids)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold data, without their comments, whose encoding does not matter."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        try:
            for number, line in enumerate(file, 1):
                data = line.partition("#")[0].strip()
                if "\0" in line or "\N{REPLACEMENT CHARACTER}" in data:
                    raise ValueError(
                        f"{path}, line {number}, is not UTF-8 text: the file has another encoding, is "
                        f"damaged, or is compressed and not named {', '.join(_OPENERS)}"
                    )
                if data:
                    yield number, data
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def _named_queries(names: list[str]) -> np.ndarray:
    try:
        return np.array([int(name) for name in names], np.int64)
    except (ValueError, OverflowError):
        ids: dict[str, int] = {}
        return np.array([ids.setdefault(name, len(ids)) for name in names], np.int64)


def _group_paths(path: Path) -> list[Path]:
    packed = path.suffix.lower() in _OPENERS
    forms = [(path.stem, ""), (path.stem, path.suffix)] if packed else []
    return [
        path.with_name(start + suffix + end)
        for start, end in (*forms, (path.name, ""))
        for suffix in _GROUP_SUFFIXES
    ]


def _grouped_queries(path: Path, rows: int) -> np.ndarray | None:
    """Each row's query, from a file of group sizes if there is one."""
    found = {source: _group_sizes(source) for source in _group_paths(path) if source.exists()}
    if not found:
        return None
    (source, sizes), *others = found.items()
    for other, other_sizes in others:
        if other_sizes != sizes:
            raise ValueError(f"{source} and {other} give different sizes for the queries; remove one")
    if sum(sizes) != rows:
        raise ValueError(f"the sizes in {source} add up to {sum(sizes)}, but {path} has {rows} rows")
    return np.repeat(np.arange(len(sizes)), sizes)


def _group_sizes(path: Path) -> list[int]:
    def size(field: str, line_number: int) -> int:
        with suppress(ValueError):
            if (value := float(field)) >= 0 and value.is_integer():  # numpy.savetxt writes 1.2e+01
                return int(value)
        raise ValueError(f"{path}, line {line_number}: {field[:40]!r} is not a number of rows")

    return [size(field, number) for number, line in _lines(path) for field in line.split()]

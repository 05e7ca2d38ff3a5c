"""One line of an SVMlight or LETOR file."""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

_LARGEST_NUMBER = 2**63 - 3  # a matrix's width, and a number plus one, must fit in int64
_FEATURES = re.compile(r"(?:[0-9]++:[^\s:]++\s*+)*+")
_MISSING = {"", "?", "na", "n/a", "none", "null"}  # beside nan; LETOR 4.0 writes NULL


class Row(NamedTuple):
    """A document's label, its query if the line names one, and its features. A missing value is NaN."""

    label: float
    query: str | None
    numbers: list[int]
    values: list[float]


def parse_row(line: str) -> Row:
    """Read `label qid:query number:value ...`. An error names the field that is wrong."""
    first, rest = _split_off(line)
    label, query = _label(first), None
    if rest[:4].lower() == "qid:":
        field, rest = _split_off(rest)
        if not (query := field[4:]):
            raise ValueError("qid: names no query")
    numbers, values = _features(rest)
    if len(set(numbers)) < len(numbers):
        repeated, _ = Counter(numbers).most_common(1)[0]
        raise ValueError(f"feature {repeated} appears more than once")
    if max(numbers, default=0) > _LARGEST_NUMBER:
        raise ValueError(f"the feature number {max(numbers)} is above the limit, {_LARGEST_NUMBER}")
    return Row(label, query, numbers, values)


def _split_off(text: str) -> tuple[str, str]:
    first, *rest = text.split(maxsplit=1)
    return first, "".join(rest)


def _label(field: str) -> float:
    with suppress(ValueError):
        if math.isfinite(label := float(field)):
            return label
    separated = "," in field or ";" in field
    advice = "; separate fields by spaces, and write decimals with a point" if separated else ""
    raise ValueError(
        f"a row starts with its label, a finite number, but this starts with {field[:40]!r}{advice}"
    )


def _features(text: str) -> tuple[list[int], list[float]]:
    if _FEATURES.fullmatch(text):  # the quick way, for a line of plain numbers
        parts = text.replace(":", " ").split()
        with suppress(ValueError):
            return list(map(int, parts[::2])), list(map(float, parts[1::2]))
    pairs = [_feature(field) for field in text.split()]
    return [number for number, _ in pairs], [value for _, value in pairs]


def _feature(field: str) -> tuple[int, float]:
    number, colon, value = field.partition(":")
    if not colon:
        raise ValueError(f"{field[:40]!r} is not a feature, which is written number:value")
    if number.lower() == "qid":
        raise ValueError("qid: must come once, directly after the label")
    if not number.isdecimal():
        raise ValueError(f"a feature's number must be a whole number of at least 0; got {number[:40]!r}")
    try:
        return int(number), math.nan if value.lower() in _MISSING else float(value)
    except ValueError:
        advice = "; write decimals with a point, and separate fields by spaces" if "," in value else ""
        raise ValueError(f"the value of feature {number} is not a number: {value[:40]!r}{advice}") from None

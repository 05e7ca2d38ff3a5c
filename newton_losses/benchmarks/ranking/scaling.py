"""Brings features of any offset and scale to a network's range, and keeps sparse ones sparse."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from .data import Documents

# Evenly spaced normal scores, so that the tails get as many knots as the middle.
_QUANTILES = np.concatenate([[0], ndtr(np.linspace(-3.5, 3.5, 127)), [1]])
# A feature in this many rows gets half of the weight that a common one does.
_HALF_TRUSTED_ROWS = 100


def select(features: Any, columns: np.ndarray) -> Any:
    """These columns of a CSR matrix, without explicit zeros. It may lack some, and its others are dropped."""
    places = columns.searchsorted(features.indices).clip(max=len(columns) - 1)
    values = np.where(columns[places] == features.indices, features.data, 0)
    selected = sparse.csr_array((values, places, features.indptr.copy()), (features.shape[0], len(columns)))
    selected.eliminate_zeros()
    return selected


@dataclass(frozen=True)
class Scaling(ABC):
    """A scaled row is `baseline`, the scaled row of zeros, plus a row of `offsets` as sparse as the file's.

    Attributes:
        columns: The files' numbers for the features in use, in rising order.
    """

    columns: np.ndarray

    @abstractmethod
    def _scale(self, place: int, values: np.ndarray) -> np.ndarray:
        """Scale values of the feature `columns[place]`."""

    @property
    def known_numbers(self) -> np.ndarray:
        """The feature numbers that the training file is known to have had."""
        return self.columns

    @cached_property
    def baseline(self) -> np.ndarray:
        return np.concatenate([self._scale(place, np.zeros(1)) for place in range(len(self.columns))])

    def offsets(self, documents: Documents) -> Any:
        """A float32 CSR matrix with a row for each document."""
        selected = select(documents.features, self.columns).tocsc()
        for place in np.flatnonzero(np.diff(selected.indptr)).tolist():
            values = selected.data[selected.indptr[place] : selected.indptr[place + 1]]
            values[:] = self._scale(place, values) - self.baseline[place]
        return selected.astype(np.float32).tocsr()


@dataclass(frozen=True)
class QuantileScaling(Scaling):
    """Maps a value to the normal score of its rank in training, so that only the values' order matters.

    Attributes:
        numbers: All feature numbers of the training file, in use or not.
        starts: Where each column's knots start, and then where the last one's end.
        knots: Rising values of a column, halved so that no difference between two overflows.
        levels: The normal score at each knot. Between knots it is interpolated.
        weights: Each column's factor, which is near 1 unless the feature is rare.
    """

    numbers: np.ndarray
    starts: np.ndarray
    knots: np.ndarray
    levels: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, documents: Documents, rows: np.ndarray) -> "QuantileScaling":
        seen = documents.features[rows]
        columns, counts = np.unique(seen.indices[seen.data != 0], return_counts=True)
        # Rare features, as most hashed ones are, let a network memorise rows. So they weigh less, or nothing.
        columns, counts = columns[counts > 1].astype(np.int64), counts[counts > 1]
        if not len(columns):
            raise ValueError(f"{documents.path} has no feature that occurs in two training rows")
        seen = select(seen, columns).tocsc()
        fits = [_knots(values / 2, len(rows)) for values in np.split(seen.data, seen.indptr[1:-1])]
        knots, levels = zip(*fits, strict=True)
        starts = np.cumsum([0, *map(len, knots)])
        trust = counts / (counts + _HALF_TRUSTED_ROWS)
        weights = trust / trust.max()
        return cls(columns, documents.numbers, starts, np.concatenate(knots), np.concatenate(levels), weights)

    @property
    def known_numbers(self) -> np.ndarray:
        return self.numbers

    def _scale(self, place: int, values: np.ndarray) -> np.ndarray:
        part = slice(self.starts[place], self.starts[place + 1])
        knots, levels, halves = self.knots[part], self.levels[part], values / 2
        if len(knots) == 1:  # it was constant in training
            return np.zeros_like(values)
        inside = halves.clip(knots[0], knots[-1])
        below = knots[1:].searchsorted(inside)
        fraction = (inside - knots[below]) / (knots[below + 1] - knots[below])
        # Values beyond those of training, such as later times, keep their order within a bounded range.
        beyond = np.arctan2(halves - inside, knots[-1] - knots[0])
        return self.weights[place] * (levels[below] + fraction * (levels[below + 1] - levels[below]) + beyond)


def _knots(stored: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Knots and levels for a column of `rows` values, which are zero unless `stored`. Ties share a rank."""
    ordered, zeros = np.sort(stored), rows - len(stored)
    quantiles = ordered[(_QUANTILES * (len(ordered) - 1)).round().astype(int)]
    knots = np.unique(np.append(quantiles, 0) if zeros else quantiles)
    middle = (ordered.searchsorted(knots, "left") + ordered.searchsorted(knots, "right")) / 2
    return knots, ndtri((middle + zeros * np.heaviside(knots, 0.5)) / rows)


@dataclass(frozen=True)
class AsinhScaling(Scaling):
    """What rankers of format 1 hold: the mean and deviation of each feature's asinh, in float32."""

    mean: np.ndarray
    deviation: np.ndarray

    def _scale(self, place: int, values: np.ndarray) -> np.ndarray:
        largest = np.finfo(np.float32).max
        compressed = np.arcsinh(values.clip(-largest, largest).astype(np.float32))
        return ((compressed - self.mean[place]) / self.deviation[place]).clip(-5, 5)

"""The orthonormal basis in which a running Hessian is taken to be diagonal."""

import math
from typing import NamedTuple

from torch import Tensor

from .._core.precision import product, without_autocast

LARGEST_MATRIX = 1024

Axes = tuple[int, ...]


def axes_of(shape: tuple[int, ...]) -> Axes:
    """A small output is one axis, with a full matrix. A larger one has a matrix for each of its own axes."""
    size = math.prod(shape)
    return (size,) if size <= LARGEST_MATRIX else tuple(length for length in shape if length > 1)


def rotated_axes(axes: Axes) -> list[int]:
    """The positions of the axes that are short enough for a matrix. The others keep their coordinates."""
    return [position for position, length in enumerate(axes) if length <= LARGEST_MATRIX]


class Basis(NamedTuple):
    """The Kronecker product of a matrix of column vectors for each rotated axis."""

    axes: Axes
    matrices: tuple[Tensor, ...]

    def analyse(self, rows: Tensor) -> Tensor:
        """The coordinates of rows (..., m)."""
        return self._multiply(rows, self.matrices)

    def synthesise(self, coordinates: Tensor) -> Tensor:
        return self._multiply(coordinates, tuple(matrix.T for matrix in self.matrices))

    def _multiply(self, rows: Tensor, matrices: tuple[Tensor, ...]) -> Tensor:
        shape = rows.shape
        for position, matrix in zip(rotated_axes(self.axes), matrices, strict=True):
            inner = math.prod(self.axes[position + 1 :])
            if inner == 1:
                rows = product(rows.reshape(-1, len(matrix)), matrix)
            else:
                rows = product(matrix.T, rows.reshape(-1, len(matrix), inner))
        return rows.reshape(shape)


class Preconditioner:
    """P = V diag(gains) Vᵀ, kept in the precision and on the device of the rows that it last met."""

    def __init__(self, basis: Basis, gains: Tensor) -> None:
        self._basis, self._gains = basis, gains
        self._ready: tuple[Basis, Tensor] | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows if rows.itemsize >= 4 else rows.float()
        if self._ready is None or (self._ready[1].dtype, self._ready[1].device) != (rows.dtype, rows.device):
            self._ready = self._prepared(rows)
        basis, weights = self._ready
        with without_autocast(rows):
            return (
                product(rows, weights)
                if weights.ndim == 2
                else basis.synthesise(basis.analyse(rows) * weights)
            )

    def _prepared(self, rows: Tensor) -> tuple[Basis, Tensor]:
        """The basis and the gains, or P itself where one product will do."""
        axes, matrices = self._basis
        if len(axes) == len(matrices) == 1:
            return self._basis, (matrices[0] * self._gains @ matrices[0].T).to(rows)
        return Basis(axes, tuple(matrix.to(rows) for matrix in matrices)), self._gains.to(rows)

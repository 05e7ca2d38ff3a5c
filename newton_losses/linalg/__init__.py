"""SPD solves, eigendecompositions and matrix roots."""

from ._cholesky import solve_spd
from ._eigh import Eigendecomposition, eigh
from ._roots import inv_sqrtm, sqrtm

__all__ = ["Eigendecomposition", "eigh", "inv_sqrtm", "solve_spd", "sqrtm"]

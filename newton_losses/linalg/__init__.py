"""SPD solves, eigendecompositions and matrix roots."""

from ._eigh import Eigendecomposition, eigh
from ._roots import inv_sqrtm, sqrtm
from ._solve import solve_spd

__all__ = ["Eigendecomposition", "eigh", "inv_sqrtm", "solve_spd", "sqrtm"]

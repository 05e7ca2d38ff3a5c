"""Gradients for any solver."""

from ._fenchel_young import FenchelYoungLoss
from ._interpolation import blackbox, imle
from ._numpy_solver import numpy_solver
from ._smoothed import smoothed
from ._spo_plus import SPOPlusLoss, regret
from ._squared_error import SmoothedSquaredError

__all__ = [
    "FenchelYoungLoss",
    "SPOPlusLoss",
    "SmoothedSquaredError",
    "blackbox",
    "imle",
    "numpy_solver",
    "regret",
    "smoothed",
]

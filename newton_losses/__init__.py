"""Damped Newton steps on a network's outputs, for any loss."""

from ._inject import InjectFisher
from ._loss import NewtonLoss
from ._protocol import FusedLoss, HessianProducts, HessianSum
from ._step_info import StepInfo

__all__ = ["FusedLoss", "HessianProducts", "HessianSum", "InjectFisher", "NewtonLoss", "StepInfo"]

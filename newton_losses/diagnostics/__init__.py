"""Sharpness, spectral flatness, and the theory of deep linear networks beyond the edge of stability."""

from ._deep_linear import Orbit, balancing_gap, deep_linear_spectrum, oscillating_modes, two_step_orbit
from ._flatness import spectral_anisotropy, spectral_flatness
from ._sharpness import sharpness

__all__ = [
    "Orbit",
    "balancing_gap",
    "deep_linear_spectrum",
    "oscillating_modes",
    "sharpness",
    "spectral_anisotropy",
    "spectral_flatness",
    "two_step_orbit",
]

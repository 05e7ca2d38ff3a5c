"""Differentiable sorting, shortest paths, and gradients for any solver."""

from . import paths, smoothing, sorting
from .paths import *  # noqa: F403
from .smoothing import *  # noqa: F403
from .sorting import *  # noqa: F403

__all__ = []
__all__ += paths.__all__
__all__ += smoothing.__all__
__all__ += sorting.__all__

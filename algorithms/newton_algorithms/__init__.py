"""Differentiable sorting, shortest paths, and gradients for any solver."""

from .paths import *  # noqa: F403
from .smoothing import *  # noqa: F403
from .sorting import *  # noqa: F403

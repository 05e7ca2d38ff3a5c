"""The spike guard: it caps a gradient that has jumped much further than the loss has."""

from .definition import WINDOW, Guard
from .dispatch import screen_on_device

__all__ = ["WINDOW", "Guard", "screen_on_device"]

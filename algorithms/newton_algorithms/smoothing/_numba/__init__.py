"""The CPU back end."""

from .gaps import gaps

KERNELS = {"gaps": gaps}

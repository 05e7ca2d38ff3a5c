"""What both packages need. Only `launcher` and `simd` load Numba, so import those on first use."""

import os

# The launcher tells a forked child by this, even if the child is the first to import it.
IMPORTING_PROCESS = os.getpid()

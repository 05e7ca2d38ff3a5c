"""The SIMD numbers that all kernels compute with, and the types of kernels' arguments."""

from typing import Any

import numpy as np

type Array = np.ndarray
type Arrays = tuple[Array, ...]
# These exist only in compiled code, so Python has no class for them.
type Vector = Any  # a value of `Lanes`, `Dual` or `Extended`
type Vectors = Any  # an array of such values

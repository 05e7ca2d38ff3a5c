"""The SIMD numbers that all kernels compute with, and the types of kernels' arguments."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
Arrays: TypeAlias = tuple[Array, ...]
# These exist only in compiled code, so Python has no class for them.
Vector: TypeAlias = Any  # a value of `Lanes`, `Dual` or `Extended`
Vectors: TypeAlias = Any  # an array of such values

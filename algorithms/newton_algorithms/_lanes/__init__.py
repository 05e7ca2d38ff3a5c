"""The SIMD numbers that the kernels of every algorithm compute with."""

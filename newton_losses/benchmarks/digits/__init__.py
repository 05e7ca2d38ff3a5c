"""Handwritten digits, and the benchmarks on them."""

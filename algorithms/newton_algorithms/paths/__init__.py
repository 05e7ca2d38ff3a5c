"""Exact and relaxed shortest paths."""

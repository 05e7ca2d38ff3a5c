"""Gradients for any solver."""

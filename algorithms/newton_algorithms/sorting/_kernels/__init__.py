"""Fused CPU kernels, each tested against its definition in torch."""

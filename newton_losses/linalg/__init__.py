"""SPD solves, eigendecompositions and matrix roots."""

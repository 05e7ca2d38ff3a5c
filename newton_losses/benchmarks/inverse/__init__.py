"""Inverse problems: learn a solution from the residual of its equation alone."""

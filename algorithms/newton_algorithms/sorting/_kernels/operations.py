"""The integers by which the operators' kernels select what to compute."""

OPERATIONS = {name: code for code, name in enumerate(("matrix", "sort", "spread", "log_spread"))}
MATRIX, SORT, SPREAD, LOG_SPREAD = OPERATIONS.values()

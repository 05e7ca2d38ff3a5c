"""Checks that a file numbers its features as the training file did."""

import math

import numpy as np

from .data import Documents
from .scaling import Scaling

_SIGNIFICANT_DEVIATIONS = 4


def check_numbering(documents: Documents, scaling: Scaling) -> None:
    numbers, known = documents.numbers, scaling.known_numbers
    for shift, start, direction in ((1, 0, "lower"), (-1, 1, "higher")):
        if _fits_better(numbers, known, shift):
            raise ValueError(
                f"{documents.path} numbers its features one {direction} than the training file did, as if "
                f"from {start} and not from {1 - start}: it has {_span(numbers)}, and training had "
                f"{_span(known)}. Write both files with the same first number."
            )
    if not np.isin(numbers, scaling.columns).any():
        raise ValueError(
            f"{documents.path} has none of the model's features: it has {_span(numbers)}, and the model "
            f"uses {_span(scaling.columns)}"
        )


def _fits_better(numbers: np.ndarray, known: np.ndarray, shift: int) -> bool:
    """Whether more of `numbers` are known once shifted, and not by chance, as a few sparse ones may be."""
    as_given, shifted = np.isin(numbers, known), np.isin(numbers + shift, known)
    gained, lost = int(np.sum(shifted & ~as_given)), int(np.sum(as_given & ~shifted))
    if gained <= lost:
        return False
    only_it_has_zero = shift == 1 and numbers[0] == 0 < known[0]
    same_layout = not lost and 2 * shifted.sum() > len(known)
    significant = gained - lost > _SIGNIFICANT_DEVIATIONS * math.sqrt(gained + lost)  # a sign test
    return bool(only_it_has_zero or same_layout or significant)


def _span(numbers: np.ndarray) -> str:
    return f"{len(numbers)} from {numbers[0]} to {numbers[-1]}" if len(numbers) else "no features"

"""What a loss asks of its kernel."""

from typing import NamedTuple

from torch import Tensor


class Request(NamedTuple):
    order: int  # of the highest derivative wanted
    scale: float  # a factor for the results
    weights: Tensor | None  # of the items
    standardise: bool  # whether the scores are still to be multiplied by `standardising_factor`

"""Reads one labelled list for the kernels of the ranking loss."""

import math
from typing import Any

from ..._lanes.elementary import helper


@helper
def read_list(scores: Any, labels: Any, mask: Any, items: Any, groups: Any, kept: Any) -> int:
    """Find the items that count, and name each one's group by the number of lower labels.

    Returns:
        The number of those items; 0 if they all have one label; −1 if there is a NaN among them.
    """
    count = 0
    for j in range(len(scores)):
        if mask[j] and not math.isinf(scores[j]):
            if math.isnan(scores[j]) or math.isnan(labels[j]):
                return -1
            items[count], kept[count] = j, labels[j]
            count += 1
    graded = False
    for j in range(count):
        label, lower = kept[j], 0
        for k in range(count):
            lower += kept[k] < label
        groups[j] = lower
        graded |= lower > 0
    return count if graded else 0

"""The most memory that an operation holds at once."""

import os
import tracemalloc
from itertools import accumulate

import torch

from .timing import Operation


def peak_bytes(operation: Operation) -> int:
    """After a warm-up call: the peak of torch's allocations, plus that of Python's, NumPy's and Numba's."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    operation()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        operation()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    in_torch = max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
    tracemalloc.start()
    try:
        operation()
        return in_torch + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

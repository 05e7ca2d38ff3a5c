"""Splits a batch over threads. Torch gives all its threads to one matrix at a time, which gains little."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


@functools.cache
def _workers(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads in which torch runs serially. A forked `process` inherits none, so it gets its own."""
    pool, all_started = ThreadPoolExecutor(threads, "newton_losses"), threading.Barrier(threads)

    def go_serial(_: int) -> None:
        torch.get_num_threads()  # torch sets up a thread on first use, which would undo the next line
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(go_serial, range(threads)))
    torch.set_num_threads(threads)  # the workers also changed the default for threads yet to start
    return pool


def map_batch(function: Callable[[Tensor], tuple[Tensor, ...]], batch: Tensor) -> tuple[Tensor, ...]:
    """`function(batch)` without a gradient, computed in one part for each of torch's threads."""
    threads = torch.get_num_threads()
    parts = _workers(threads, os.getpid()).map(function, batch.detach().chunk(threads))
    return tuple(map(torch.cat, zip(*parts, strict=True)))

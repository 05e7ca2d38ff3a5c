"""Running a benchmark under torchrun."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def world() -> Any:
    """The group of all processes, or None when there is one process."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def is_main() -> bool:
    """Whether this is the process that prints and writes."""
    return world() is None or dist.get_rank() == 0


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Join torchrun's other processes, if it started this one."""
    if "LOCAL_RANK" not in os.environ or world() is not None:
        yield
        return
    if torch.device(device).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Gloo's threads run until nothing refers to the group, and can abort a process that is exiting. Training
    # imports this module, whose default arguments would refer to it for good.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        gc.collect()
        dist.destroy_process_group()


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in the order of ranks."""
    if world() is None:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rank_and_size() -> tuple[int, int]:
    return (0, 1) if world() is None else (dist.get_rank(), dist.get_world_size())

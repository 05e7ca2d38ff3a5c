"""Starts a kernel, with the wiring and a tape for each program."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._methods import Network
from .._methods._distributions import DISTRIBUTIONS
from .._methods._wiring import partners
from .blocks import Block
from .sweeps import FIELDS

# Past either limit, each program takes several turns.
_MOST_PROGRAMS = 8192
_TAPE_BYTES = 2**28


@functools.cache  # for good, since a CUDA graph may hold the address
def _wiring(network: str, n: int, device: torch.device) -> Tensor:
    return torch.stack(partners(network, torch.arange(n, device="cpu")), 1).int().to(device)


def count_programs(tasks: int, bytes_each: int, bytes_to_spare: int = 0) -> int:
    return min(tasks, _MOST_PROGRAMS, max(_TAPE_BYTES, bytes_to_spare) // bytes_each)


def launch(
    body: Any, method: Network, x: Tensor, block: Block, tasks: int, *arguments: Any, **constants: Any
) -> None:
    """Run `body` on that many tasks of the lists `x`. It takes its own `arguments` after the shared ones."""
    n, wiring = x.shape[1], _wiring(method.name, x.shape[1], x.device)
    # A thin tail's logs grow so large that float32 would lose their differences.
    is_thin = DISTRIBUTIONS[method.distribution].log_tail is not None
    dtype, layers = torch.float64 if is_thin and constants["LOGS"] else x.dtype, wiring.shape[0]
    size = layers * (FIELDS.value + block.columns) * block.tasks * block.wires
    size *= 2 if constants.get("TANGENTS") else 1
    programs = count_programs(-(-tasks // block.tasks), size * dtype.itemsize)
    tapes = x.new_empty(programs * size, dtype=dtype)
    shared = x, wiring, tapes, size, n, layers, tasks, 1 / method.temperature, method.limit(x.dtype)
    # Left to itself, NVIDIA's assembler spills a few registers to fit more programs on the chip.
    options = {"num_warps": block.warps, "enable_fp_fusion": True} | (
        {} if torch.version.hip else {"maxnreg": 255}
    )
    with torch.cuda.device_of(x):
        body[(programs,)](*shared, *arguments, method.distribution, *block, **constants, **options)

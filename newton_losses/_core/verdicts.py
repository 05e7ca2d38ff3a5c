"""Compares each compiled GPU kernel once with its definition, before it serves.

After one mismatch or failure, no kernel is trusted for the rest of the process.
"""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

# Of an error, relative to the largest entry.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}

Pairs = list[tuple[Tensor, Tensor]]  # a kernel's results, each with the definition's on the host
# Takes a kernel's name, whatever else tells its compiled forms apart, a dtype and a device.
Trial = Callable[..., Pairs]


def relative_error(trial: Trial, *key: Hashable) -> float:
    """The largest of a trial."""
    errors = [(found.cpu() - expected).abs().max() / expected.abs().max() for found, expected in trial(*key)]
    return torch.stack(errors).max().item()


class Verdicts:
    """Which kernels have agreed with the definition, and whether any has not."""

    def __init__(self) -> None:
        self.passed: set[tuple] = set()
        self.failed = False

    def trusts(self, trial: Trial, x: Tensor, name: str, *form: Hashable) -> bool:
        """Whether the kernel that would serve `x` is right."""
        key = trial, name, *form, x.dtype, x.device
        # The comparison waits for the device, which the recording of a CUDA graph forbids.
        if not (
            self.failed or key in self.passed or (x.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            # A new thread is free of the caller's autocast, inference mode, checkpointing and default device.
            with ThreadPoolExecutor(1) as thread:
                outcome = thread.submit(relative_error, trial, *key[1:])
            if (exception := outcome.exception()) is not None:
                self._fail(name, f"failed with {exception!r}")
            elif outcome.result() <= TOLERANCES[x.dtype]:
                self.passed.add(key)
            else:
                self._fail(name, f"differs from its definition by {outcome.result():.1e} of its size")
        return not self.failed and key in self.passed

    def _fail(self, name: str, reason: str) -> None:
        self.failed = True
        warnings.warn(
            "newton-losses will use its definitions in torch, which are right but slower: "
            f"the Triton kernel for {name!r} {reason}",
            RuntimeWarning,
            stacklevel=2,
        )


verdicts = Verdicts()

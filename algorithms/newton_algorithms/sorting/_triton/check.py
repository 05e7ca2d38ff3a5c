"""Compares each compiled kernel once with the definition, before it serves.

After one mismatch or failure, no kernel is trusted for the rest of the process.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.functional import vhp, vjp

from .._losses._ranking import cross_entropy_definition
from .._methods import Network
from .._padding import arrange, pack
from .blocks import width

# Of an error, relative to the largest entry.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}

Pairs = list[tuple[Tensor, Tensor]]  # a kernel's results, each with the definition's


class Trial:
    """Small lists with padding and tied labels. The definition takes them in float64 on the host."""

    def __init__(self, distribution: str, n: int, dtype: torch.dtype, device: torch.device) -> None:
        self.generator, self.dtype, self.device = torch.Generator().manual_seed(0), dtype, device
        # Both networks run the same compiled code, and this one has fewer layers.
        self.method, batch = Network("bitonic", 0.3, distribution), max(3, 72 // n)
        self.x, self.labels, self.mask = (
            self.draw(batch, n),
            (3 * self.draw(batch, n)).round(),
            self.draw(batch, n) < 1,
        )
        self.x[1] *= 8
        self.mask[0] = True

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).double()

    def moved(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype if x.is_floating_point() else x.dtype)

    def operator(self, operation: str) -> Pairs:
        from .network_operators import operate

        x, count, _ = pack(self.x, ~self.mask)[0]
        real = torch.arange(x.shape[1]) < count
        weights = () if operation in ("matrix", "sort") else (self.draw(*x.shape).relu() * real,)
        real = real.unsqueeze(1) & real.unsqueeze(2) if operation == "matrix" else real
        options, cotangent = (x.shape[1],) if operation == "log_top" else (), self.draw(*real.shape)
        definition = getattr(self.method, operation)
        expected = vjp(lambda x: definition(x, count, *weights, *options).where(real, 0), x, cotangent)
        result, pull_back = operate(self.method, operation, *map(self.moved, (x, count, *weights)))
        return list(zip((result, pull_back(self.moved(cotangent))), expected, strict=True))

    def _loss_arguments(self) -> tuple[Network, Tensor, Tensor, Tensor, Tensor]:
        count, items, _ = arrange(~self.mask)
        return (
            self.method,
            self.moved(self.x),
            self.labels.to(self.device),
            self.moved(count),
            self.moved(items),
        )

    def _losses(self, x: Tensor, *weights: Tensor) -> Tensor:
        return cross_entropy_definition(self.method, (x, self.labels, self.mask), *weights)

    def loss(self) -> Pairs:
        from .network_loss import losses

        def compare(*weights: Tensor) -> Pairs:
            expected = vjp(lambda x: 0.7 * self._losses(x, *weights), self.x, self.x.new_ones(len(self.x)))
            found = losses(*self._loss_arguments(), True, 0.7, *map(self.moved, weights))
            return list(zip(found, expected, strict=True))

        return compare() + compare(self.draw(*self.x.shape).abs())

    def hessian(self) -> Pairs:
        from .network_loss import hessian_sum

        weights, direction = map(self.draw, self.x.shape)
        _, expected = vhp(lambda shift: self._losses(self.x + shift) @ weights, 0 * direction, direction)
        return [
            (hessian_sum(*self._loss_arguments(), self.moved(weights)).cpu().double() @ direction, expected)
        ]


def relative_error(name: str, distribution: str, n: int, dtype: torch.dtype, device: torch.device) -> float:
    """The largest in a `Trial` of "loss", "hessian" or an operation."""
    trial = Trial(distribution, n, dtype, device)
    run: Callable[[], Pairs] = getattr(trial, name, partial(trial.operator, name))
    errors = [(found.cpu() - expected).abs().max() / expected.abs().max() for found, expected in run()]
    return torch.stack(errors).max().item()


@dataclass
class Verdicts:
    """Which kernels have agreed with the definition, and whether any has not."""

    passed: set[tuple] = field(default_factory=set)
    failed: bool = False

    def trusts(self, name: str, method: Network, x: Tensor) -> bool:
        """Whether the kernel that would serve these lists is right."""
        key = name, method.distribution, width(x.shape[1]), x.dtype, x.device
        # The comparison waits for the device, which the recording of a CUDA graph forbids.
        if not (
            self.failed or key in self.passed or (x.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            # A new thread is free of the caller's autocast, inference mode, checkpointing and default device.
            with ThreadPoolExecutor(1) as thread:
                outcome = thread.submit(relative_error, *key)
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
            "Sorting networks will use their definition in torch, which is right but slower: "
            f"the Triton kernel for {name!r} {reason}",
            RuntimeWarning,
            stacklevel=2,
        )

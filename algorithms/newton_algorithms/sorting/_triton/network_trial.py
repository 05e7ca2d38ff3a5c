"""The small input on which a network's kernel is compared with the definition."""

import torch
from torch import Tensor
from torch.autograd.functional import vhp, vjp

from newton_losses._core.verdicts import Pairs

from .._losses._ranking import cross_entropy_definition
from .._methods import Network
from .._padding import masked, pack


class _Trial:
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

    def _loss_arguments(self) -> tuple[Network, Tensor, Tensor]:
        return self.method, self.moved(masked(self.x, self.mask, torch.inf)), self.labels.to(self.device)

    def _losses(self, x: Tensor, *weights: Tensor) -> Tensor:
        return cross_entropy_definition(self.method, (x, self.labels, self.mask), *weights)

    def loss(self) -> Pairs:
        from .network_loss import losses

        def compare(*weights: Tensor) -> Pairs:
            expected = vjp(lambda x: 0.7 * self._losses(x, *weights), self.x, self.x.new_ones(len(self.x)))
            found = losses(*self._loss_arguments(), True, 0.7, *map(self.moved, weights))
            return list(zip(found, (*expected, self.mask.sum(1).double()), strict=True))

        return compare() + compare(self.draw(*self.x.shape).abs())

    def hessian(self) -> Pairs:
        from .network_loss import hessian_sum

        weights, direction = map(self.draw, self.x.shape)
        _, expected = vhp(lambda shift: self._losses(self.x + shift) @ weights, 0 * direction, direction)
        return [
            (hessian_sum(*self._loss_arguments(), self.moved(weights)).cpu().double() @ direction, expected)
        ]


def network_trial(name: str, distribution: str, n: int, dtype: torch.dtype, device: torch.device) -> Pairs:
    """Of "loss", "hessian" or an operation."""
    trial = _Trial(distribution, n, dtype, device)
    return getattr(trial, name)() if name in ("loss", "hessian") else trial.operator(name)

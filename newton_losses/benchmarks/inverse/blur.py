"""Real digits under a Gaussian blur."""

import torch
from torch import Tensor

from ..digits.data import load_digits
from ..digits.models import resized_for

_WIDTH = 0.9


class Blur:
    """b = A u plus normal noise of deviation `noise`, drawn once for each digit. The network is given b."""

    def __init__(self, data: str | None, noise: float) -> None:
        digits = load_digits(data)
        self.source, self.checksum = digits.name, digits.checksum
        self._images = {split: resized_for("small", images) for split, (images, _) in digits.splits.items()}
        self.shape = tuple(self._images["train"].shape[1:])
        pixels = torch.arange(self.shape[0])
        weights = torch.exp(-((pixels[:, None] - pixels) ** 2) / (2 * _WIDTH**2))
        self._kernel = weights / weights.sum(1, keepdim=True)
        generator = torch.Generator().manual_seed(0)
        self._observed = {
            split: self._blurred(images) + noise * torch.randn(images.shape, generator=generator)
            for split, images in self._images.items()
        }

    def instances(self, split: str) -> tuple[Tensor, ...]:
        return self._observed[split].flatten(1), self._observed[split]

    def residual(self, prediction: Tensor, *arguments: Tensor) -> Tensor:
        return self._blurred(prediction) - arguments[0]

    def solutions(self, split: str) -> Tensor:
        return self._images[split]

    def _blurred(self, images: Tensor) -> Tensor:
        kernel = self._kernel.to(images.device)
        return kernel @ images @ kernel.T

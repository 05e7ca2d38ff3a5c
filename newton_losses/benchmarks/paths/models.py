"""Networks from a map's tiles, (n, k, k, 8, 8, 3) uint8, to its costs, (n, k, k)."""

import torch
from torch import Tensor, nn

from .data import TILE, as_images

_GREY, _CONTRAST = 112.0, 64.0
_PIXELS = TILE * TILE * 3
_LEAST_PRICE = 0.25
_PRICE_PACE = 3.0  # under Adam, prices move this much faster than templates


class SmallCosts(nn.Module):
    """Sorts each tile softly into one of a few learned kinds, and learns a price for each kind.

    Paths do not change when all costs shrink, and under noise a loss can gain by shrinking them to nothing.
    A least price prevents that.
    """

    def __init__(self, kinds: int = 16) -> None:
        super().__init__()
        self.templates = nn.Parameter(torch.randn(kinds, _PIXELS) / 4)  # large, so that kinds start apart
        self.biases = nn.Parameter(torch.zeros(kinds))
        self.log_prices = nn.Parameter(torch.randn(kinds) / _PRICE_PACE)

    def forward(self, tiles: Tensor) -> Tensor:
        # Standardising the weights in place of the pixels saves two passes over the images.
        weight = self.templates / _CONTRAST
        bias = self.biases - _GREY * weight.sum(1)
        scores = nn.functional.linear(tiles.reshape(-1, _PIXELS).float(), weight, bias)
        kinds = scores.T.softmax(0)  # much faster than along a short last axis
        prices = _LEAST_PRICE * (1 + (_PRICE_PACE * self.log_prices).exp())
        return (prices @ kinds).view(tiles.shape[:3])


def _convolution(inputs: int, side: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, 64, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(64))


class PublishedCosts(nn.Module):
    """ResNet-18's stem and first stage, max-pooled to the cells and averaged over the channels."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(3, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1))
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(64, 3), nn.ReLU(), _convolution(64, 3)) for _ in range(2)
        )

    def forward(self, tiles: Tensor) -> Tensor:
        features = self.stem((as_images(tiles).permute(0, 3, 1, 2).float() - _GREY) / _CONTRAST)
        for block in self.blocks:
            features = (features + block(features)).relu()
        return nn.functional.adaptive_max_pool2d(features, tiles.shape[1]).mean(1).abs()

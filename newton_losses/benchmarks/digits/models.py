"""Networks that score a number from its four digits: (..., 4, side, side) to (...)."""

from torch import Tensor, nn

DIGITS_PER_NUMBER = 4


class SmallScorer(nn.Module):
    """One perceptron embeds each digit, and another scores the four embeddings."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.digit = nn.Sequential(nn.Linear(side**2, 96), nn.ReLU(), nn.Linear(96, 24), nn.ReLU())
        self.number = nn.Sequential(nn.Linear(24 * DIGITS_PER_NUMBER, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.digit(images.flatten(-2).flatten(0, -2))
        return self.number(embeddings.view(-1, 24 * DIGITS_PER_NUMBER)).view(images.shape[:-3])


class PublishedScorer(nn.Module):
    """The convolutional network of the papers, on the four 28×28 digits side by side."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(12544, 64), nn.ReLU(), nn.Linear(64, 1)),
        )

    def forward(self, images: Tensor) -> Tensor:
        numbers = images.transpose(-3, -2).reshape(-1, 1, 28, 28 * DIGITS_PER_NUMBER)
        return self.layers(numbers).view(images.shape[:-3])


def resized_for(model: str, images: Tensor) -> Tensor:
    """28×28 for the published network. The small one takes MNIST at 12×12, less its empty border."""
    if model == "cnn":
        return nn.functional.interpolate(images.unsqueeze(1), size=28, mode="bilinear").squeeze(1)
    return nn.functional.avg_pool2d(images[:, 2:-2, 2:-2], 2) if images.shape[-1] == 28 else images

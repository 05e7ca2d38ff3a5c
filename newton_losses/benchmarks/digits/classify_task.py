"""Ordinary classification: a well-behaved loss, on which a Newton loss should change nothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..task import Predict
from .data import load_digits
from .models import resized_for


class ClassifyTask:
    def __init__(self, *, data: str | None = None, batch: int = 100) -> None:
        digits = load_digits(data)
        self._splits = {
            name: (resized_for("small", x).flatten(1), y) for name, (x, y) in digits.splits.items()
        }
        self._batch = batch
        self.title = f"Classifying {digits.name}"
        self.settings = {"name": "classify", "data": digits.name, "checksum": digits.checksum, "batch": batch}

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(self._splits["train"][0].shape[1], 96), nn.ReLU(), nn.Linear(96, 10))

    def build_loss(self) -> Callable[..., Tensor]:
        return nn.CrossEntropyLoss()

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        images, labels = self._splits["train"]
        chosen = torch.randint(len(labels), (self._batch,), generator=generator)
        return images[chosen], labels[chosen]

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        images, labels = self._splits[split]
        return {"right %": 100 * (predict(images).argmax(1) == labels).double().mean().item()}

"""The four-digit benchmark: score each of n numbers alone, supervised only by their order."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from newton_algorithms import RankingLoss

from ..task import Predict
from .data import load_digits
from .losses import CONTROLS, SORTING_LOSSES
from .models import DIGITS_PER_NUMBER, PublishedScorer, SmallScorer, resized_for

_PLACE_VALUES = torch.tensor([1000, 100, 10, 1])
_EVALUATION_LISTS = {"validation": 1000, "test": 5000}
_EVALUATION_NUMBERS_AT_ONCE = 1000


def published_temperature(method: str, distribution: str, n: int) -> float:
    if method == "neural_sort":
        return 1.0
    return 0.01 if method != "soft_sort" and distribution == "cauchy" and n >= 10 else 0.1


class SortTask:
    def __init__(
        self,
        *,
        data: str | None = None,
        method: str = "odd_even",
        distribution: str = "cauchy",
        temperature: float | None = None,
        n: int = 5,
        loss: str = "stable",
        model: str = "small",
        batch: int = 50,
    ) -> None:
        if temperature is None:
            temperature = published_temperature(method, distribution, n)
        # Ours first, for its checks, so that a bad option is reported before the data is read.
        RankingLoss(method, temperature=temperature, distribution=distribution)
        self._loss: Callable[..., Tensor]
        if loss in CONTROLS:
            self._loss, description = partial(CONTROLS[loss], temperature=temperature), loss.replace("_", "-")
        else:
            self._loss = SORTING_LOSSES[loss](method, temperature=temperature, distribution=distribution)
            relaxation = method if method in ("neural_sort", "soft_sort") else f"{method} ({distribution})"
            description = f"{relaxation}, {loss}"
        digits = load_digits(data)
        self._splits = {name: (resized_for(model, x), labels) for name, (x, labels) in digits.splits.items()}
        self._n, self._model, self._batch = n, model, batch
        self.title = f"Ranking {n} four-digit numbers of {digits.name}: {description} loss"
        self.settings = {
            "name": "sort",
            "data": digits.name,
            "checksum": digits.checksum,
            "method": method,
            "distribution": distribution,
            "temperature": temperature,
            "n": n,
            "loss": loss,
            "model": model,
            "batch": batch,
        }

    def build_model(self) -> nn.Module:
        return PublishedScorer() if self._model == "cnn" else SmallScorer(self._splits["train"][0].shape[-1])

    def build_loss(self) -> Callable[..., Tensor]:
        return self._loss

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        return self._lists("train", self._draw("train", self._batch, generator))

    def _draw(self, split: str, lists: int, generator: torch.Generator) -> Tensor:
        return torch.randint(
            len(self._splits[split][1]), (lists, self._n, DIGITS_PER_NUMBER), generator=generator
        )

    def _lists(self, split: str, chosen: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self._splits[split]
        pixels = images.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        return pixels, (labels[chosen] * _PLACE_VALUES).sum(-1)

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        chosen = self._draw(split, _EVALUATION_LISTS[split], torch.Generator().manual_seed(0))
        parts = []
        for part in chosen.split(max(1, _EVALUATION_NUMBERS_AT_ONCE // self._n)):
            images, numbers = self._lists(split, part)
            parts.append(at_right_rank(predict(images), numbers))
        right = torch.cat(parts)
        return {
            "lists right %": 100 * right.all(-1).double().mean().item(),
            "items right %": 100 * right.double().mean().item(),
        }


def at_right_rank(scores: Tensor, numbers: Tensor) -> Tensor:
    """For each rank, whether the item put there belongs there. Equal numbers may come in either order."""
    return numbers.gather(-1, scores.argsort(dim=-1, stable=True)) == numbers.sort(dim=-1).values

"""The task: predict each cell's cost so that the shortest path matches the label."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from newton_algorithms import shortest_path

from ..task import Predict
from .losses import DISTANCES, METHODS, Loss, build_loss
from .models import PublishedCosts, SmallCosts
from .terrain import synthetic_terrain
from .warcraft import read_warcraft

_MODELS = {"small": SmallCosts, "resnet": PublishedCosts}
_EVALUATION_CELLS_AT_ONCE = 10_000


class PathTask:
    """Options left at None take the method's default. One that the method does not read is an error."""

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        size: int = 12,
        method: str = "fenchel_young",
        loss: str | None = None,
        loop: str | None = None,
        temperature: float | None = None,
        samples: int | None = None,
        sigma: float | None = None,
        model: str = "small",
        batch: int = 70,
    ) -> None:
        for name, value, choices in (
            ("method", method, METHODS),
            ("model", model, _MODELS),
            ("loss", loss or "l1", DISTANCES),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        given = {"loss": loss, "loop": loop, "temperature": temperature, "samples": samples, "sigma": sigma}
        options: dict[str, Any] = METHODS[method] | {name: x for name, x in given.items() if x is not None}
        label = method.replace("_", "-")
        if unread := [name for name in options if name not in METHODS[method]]:
            raise ValueError(f"{label} takes no {unread[0]}; its options are {', '.join(METHODS[method])}")

        self.maps = synthetic_terrain(size) if data is None else read_warcraft(Path(data), size)
        # The published 25 sweeps at 12×12, or more if a label would be cut short.
        sweeps = max(2 * size + 1, int(self.maps.splits["train"].paths.sum((1, 2)).max()))
        self._loss = build_loss(method, options, batch=batch, sweeps=sweeps)
        self._model, self._batch = model, batch
        details = ", ".join(f"{name} {value}" for name, value in options.items())
        self.title = f"Shortest paths on {size}×{size} {self.maps.name}: {label} ({details})"
        self.settings = {
            "name": "path",
            "data": self.maps.name,
            "checksum": self.maps.checksum,
            "size": size,
            "method": method,
            **options,
            "model": model,
            "batch": batch,
        }

    def build_model(self) -> nn.Module:
        return _MODELS[self._model]()

    def build_loss(self) -> Loss:
        return self._loss

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        train = self.maps.splits["train"]
        chosen = torch.randint(len(train.paths), (self._batch,), generator=generator)
        return train.tiles(chosen), train.paths[chosen].float()

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        maps = self.maps.splits[split]
        parts = torch.arange(len(maps.paths)).split(
            max(1, _EVALUATION_CELLS_AT_ONCE // maps.paths[0].numel())
        )
        paths = shortest_path(torch.cat([predict(maps.tiles(part)) for part in parts]))
        return {
            "optimal cost %": 100 * is_optimal(paths, maps.costs).double().mean().item(),
            "exact path %": 100 * (paths == maps.paths).flatten(1).all(1).double().mean().item(),
        }


def is_optimal(paths: Tensor, costs: Tensor) -> Tensor:
    """Whether each path is as cheap as the best, but for the rounding of a sum."""
    return (paths * costs).sum((1, 2)) <= (shortest_path(costs) * costs).sum((1, 2)) * (1 + 1e-12)

"""The task: map an instance to its solution, supervised only by the residual."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..task import ERROR, Predict
from .blur import Blur
from .diffusion import Diffusion
from .problem import InverseProblem

_HIDDEN = 128
_DEFAULT_SIZES = {1: 32, 2: 16}
# The instances are held in memory, and their reference solutions come from a banded solver.
_LARGEST_SIZES = {1: 1024, 2: 64}


@lru_cache(maxsize=1)
def _diffusion(size: int, dims: int, darcy: bool) -> Diffusion:
    return Diffusion(size, dims, darcy=darcy)


class InverseTask:
    """Options left at None take the problem's default. One that the problem does not read is an error.

    With `supervised`, a control, the loss is the squared distance from the true solution.
    """

    def __init__(
        self,
        problem: str = "poisson",
        *,
        dims: int | None = None,
        size: int | None = None,
        noise: float | None = None,
        data: str | None = None,
        supervised: bool = False,
        batch: int = 64,
    ) -> None:
        unread = {"dims": dims, "size": size} if problem == "deblur" else {"noise": noise, "data": data}
        if given := [name for name, value in unread.items() if value is not None]:
            raise ValueError(f"{problem} takes no {given[0]}")
        self.problem: InverseProblem
        details: dict[str, Any] = {}
        if problem == "deblur":
            self.problem = blur = Blur(data, noise or 0.0)
            details = {"checksum": blur.checksum, "noise": noise or 0.0}
            name = f"Deblurring {blur.source}" + (f" with noise of {noise:g}" if noise else "")
        else:
            dims = dims or 1
            size = size or _DEFAULT_SIZES[dims]
            if size > _LARGEST_SIZES[dims]:
                raise ValueError(
                    f"in {dims} dimensions the size can be {_LARGEST_SIZES[dims]} at most; got {size}"
                )
            self.problem = _diffusion(size, dims, problem == "darcy")
            name = f"{problem.title()} on {'×'.join([str(size)] * dims)} points"
        self._supervised, self._batch = supervised, batch
        self.title = f"{name}, learned from {'the true solutions' if supervised else 'the residual alone'}"
        self.settings = {
            "name": "inverse",
            "problem": problem,
            "data": self.problem.source,
            "shape": list(self.problem.shape),
            **details,
            "supervised": supervised,
            "batch": batch,
        }

    def build_model(self) -> nn.Module:
        shape, features = self.problem.shape, self.problem.instances("train")[0].shape[1]
        if self._supervised:  # solve now, outside the training time
            self.problem.solutions("train")
        return nn.Sequential(
            *(nn.Linear(features, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU()),
            *(nn.Linear(_HIDDEN, math.prod(shape)), nn.Unflatten(1, shape)),
        )

    def build_loss(self) -> Callable[..., Tensor]:
        if self._supervised:
            return nn.functional.mse_loss
        return lambda prediction, *arguments: self.problem.residual(prediction, *arguments).square().mean()

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        inputs, *arguments = self.problem.instances("train")
        targets = [self.problem.solutions("train")] if self._supervised else arguments
        chosen = torch.randint(len(inputs), (self._batch,), generator=generator)
        return tuple(x.index_select(0, chosen) for x in (inputs, *targets))

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        solutions = self.problem.solutions(split)
        return {
            ERROR: (
                torch.dist(predict(self.problem.instances(split)[0]), solutions) / solutions.norm()
            ).item()
        }

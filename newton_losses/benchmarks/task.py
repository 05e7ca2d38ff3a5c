"""What the training loop needs from a benchmark, and what it gives back."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Predict = Callable[[Tensor], Tensor]


class Task(Protocol):
    """A data set, a model and a loss.

    Attributes:
        title: One line for tables and figures.
        settings: All that tells this task from another, as JSON values.
    """

    title: str
    settings: dict[str, Any]

    def build_model(self) -> nn.Module: ...

    def build_loss(self) -> Callable[..., Tensor]:
        """A mean loss. Noise, if it draws any, comes from torch's global generator."""

    def sample(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        """A training batch on the CPU, batch axis first: the model's input, then the loss's arguments."""

    def evaluate(self, predict: Predict, split: str) -> dict[str, float]:
        """Metrics on "validation" or "test". The first picks the best checkpoint, and higher is better.

        `predict` maps a CPU batch of inputs to the model's outputs on the CPU.
        """


@dataclass(frozen=True)
class Training:
    """How to train with Adam.

    Attributes:
        curvature: "none" for the plain loss, or one of `NewtonLoss`'s.
        clip: The greatest norm of the parameters' gradient.
        decay_at: Fractions of the run at which the learning rate is divided by ten.
        evaluations: How many times to validate and save a checkpoint.
    """

    steps: int
    learning_rate: float
    curvature: str = "none"
    damping: float | str = "auto"
    indefinite: str = "abs"
    clip: float | None = None
    decay_at: tuple[float, ...] = ()
    evaluations: int = 10
    seed: int = 0
    device: str = "cpu"

    @property
    def label(self) -> str:
        name = self.curvature.replace("_", "-")
        return name if self.curvature == "none" or self.damping == "auto" else f"{name}, λ = {self.damping:g}"


@dataclass
class Run:
    """A finished run.

    Attributes:
        history: At each validation: the step, the mean training loss since the last, the metrics, and the
            training time since the first step, by the clock ("seconds") and the processor ("cpu_seconds").
        test: The metrics of the model that validated best.
        diverged: Whether a non-finite gradient ended the run early.
    """

    task: dict[str, Any]
    training: dict[str, Any]
    history: list[dict[str, float]] = field(default_factory=list)
    test: dict[str, float] = field(default_factory=dict)
    best_step: int = 0
    diverged: bool = False

    @classmethod
    def of(cls, task: Task, training: Training) -> "Run":
        return cls(task.settings, asdict(training))

    @property
    def key(self) -> str:
        """The same for two runs exactly when their settings are."""
        return hashlib.sha256(json.dumps([self.task, self.training], sort_keys=True).encode()).hexdigest()[
            :16
        ]

    @property
    def metric(self) -> str:
        """The name of the metric that decides."""
        return next(iter(self.test))

    @property
    def label(self) -> str:
        return Training(**self.training).label

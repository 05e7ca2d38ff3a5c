"""What the training loop needs from a benchmark, and what it gives back."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Predict = Callable[[Tensor], Tensor]

# The one metric for which lower is better.
ERROR = "relative error"
# Result files and checkpoints are found by their settings. These came later, so their defaults go unwritten.
_LATER_SETTINGS = {"anneal": False, "optimizer": "adam", "keep": "best"}


def merit(metric: str, value: Any) -> Any:
    """A metric's value with the sign that makes higher better."""
    return -value if metric == ERROR else value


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
        """Metrics on "validation" or "test". The first picks the best checkpoint, by its `merit`.

        `predict` maps a CPU batch of inputs to the model's outputs on the CPU.
        """


@dataclass(frozen=True)
class Training:
    """How to train.

    Attributes:
        curvature: "none" for the plain loss, or one of `NewtonLoss`'s.
        clip: The greatest norm of the parameters' gradient.
        decay_at: Fractions of the run at which the learning rate is divided by ten.
        evaluations: How many times to validate and save a checkpoint.
        anneal: Whether the learning rate falls linearly to zero over the second half of the run.
        optimizer: "adam", or "soap" from pytorch_optimizer.
        keep: Which model to test: the one that validated "best", or the "last".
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
    anneal: bool = False
    optimizer: str = "adam"
    keep: str = "best"

    def learning_rate_at(self, step: int) -> float:
        rate = self.learning_rate * 0.1 ** sum(step >= fraction * self.steps for fraction in self.decay_at)
        return rate * min(1.0, 2 * (1 - step / self.steps)) if self.anneal else rate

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
        test: The metrics of the model that was kept.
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
        settings = asdict(training).items()
        return cls(
            task.settings, {name: x for name, x in settings if (name, x) not in _LATER_SETTINGS.items()}
        )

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

"""What a study is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..task import Task, Training

# The arm with this label is held against the tuned ones.
RECOMMENDED = "recommended"


@dataclass(frozen=True)
class Arm:
    """One way to train: a row of a table.

    Attributes:
        task: Options that replace the cell's for the task.
        training: Fields that replace the cell's in its `Training`.
        tuned: A field of `Training` to choose from `candidates`, by validation score on the tuning seed.
        against: The label of the arm that this one is tested against.
    """

    label: str
    task: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    tuned: str | None = None
    candidates: Sequence[float] = ()
    against: str | None = None


@dataclass(frozen=True)
class Cell:
    """One problem that several arms are compared on. The cells of a `part` share a table."""

    part: str
    label: str
    build: Callable[..., Task]
    task: dict[str, Any]
    training: Training
    arms: Sequence[Arm]


@dataclass(frozen=True)
class Study:
    cells: Sequence[Cell]
    seeds: Sequence[int]
    tuning_seed: int = 1000

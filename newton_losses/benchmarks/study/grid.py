"""What a study is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..task import Task, Training


@dataclass(frozen=True)
class Arm:
    """One way to train: a row of a table.

    Attributes:
        task: Options that replace the cell's for the task.
        training: Fields that replace the cell's in its `Training`.
        tuned: A field of `Training` or an option of the task, to choose from `candidates` by validation
            score on the tuning seed.
        against: The label of the arm that this one is tested against.
        ours: Whether this is a way that the library recommends, as opposed to a control.
        most_seeds: A limit for an arm that is slow.
        length: How many times the cell's steps it trains for.
    """

    label: str
    task: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    tuned: str | None = None
    candidates: Sequence[float] = ()
    against: str | None = None
    ours: bool = False
    most_seeds: int | None = None
    length: int = 1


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
    """With `tune_learning_rates`, every arm also chooses its learning rate on the tuning seed."""

    cells: Sequence[Cell]
    seeds: Sequence[int]
    tuning_seed: int = 1000
    tune_learning_rates: bool = False

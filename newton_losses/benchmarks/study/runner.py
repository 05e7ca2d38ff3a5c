"""Runs a study. Each run is a file, so a study can stop and resume, and its parts can run apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import processes
from ..storage import add_runs, load_runs
from ..task import Run, Task, Training
from ..training import checkpoint_path, train
from .grid import Arm, Cell, Study


@dataclass
class Outcome:
    """An arm's finished runs in a cell: by candidate on the tuning seed, and by seed with the chosen one."""

    cell: Cell
    arm: Arm
    tuning: dict[float, Run] = field(default_factory=dict)
    chosen: float | None = None
    runs: dict[int, Run] = field(default_factory=dict)


def validation_score(run: Run) -> float:
    return max((point[run.metric] for point in run.history), default=float("-inf"))


def run_study(
    study: Study, out: Path, selected: Callable[[str], bool], announce: Callable[[str, Run], None]
) -> Iterator[Outcome]:
    """Yield what `out` holds for each arm, first training what is missing if the arm's name is `selected`."""
    for cell in study.cells:
        for arm in cell.arms:
            name = f"{cell.part} / {cell.label} / {arm.label}"
            yield _outcome(study, cell, arm, out / "runs", name if selected(name) else None, announce)


def _outcome(
    study: Study, cell: Cell, arm: Arm, folder: Path, name: str | None, announce: Callable[[str, Run], None]
) -> Outcome:
    task, outcome = cell.build(**{**cell.task, **arm.task}), Outcome(cell, arm)

    def obtain(**fields: Any) -> Run | None:
        training = replace(cell.training, **arm.training, **fields)
        run = _stored(task, training, folder)
        if run is None and name is not None:
            run = _trained(task, training, folder)
            announce(f"{name} ({', '.join(f'{key} {value:g}' for key, value in fields.items())})", run)
        return run

    choice = {}
    if arm.tuned is not None:
        tried = {value: obtain(seed=study.tuning_seed, **{arm.tuned: value}) for value in arm.candidates}
        outcome.tuning = {value: run for value, run in tried.items() if run is not None}
        if len(outcome.tuning) < len(tried):
            return outcome
        outcome.chosen = max(outcome.tuning, key=lambda value: validation_score(outcome.tuning[value]))
        choice = {arm.tuned: outcome.chosen}
    outcome.runs = {seed: run for seed in study.seeds if (run := obtain(seed=seed, **choice)) is not None}
    return outcome


def _stored(task: Task, training: Training, folder: Path) -> Run | None:
    found = load_runs(folder / f"{Run.of(task, training).key}.json")
    return processes.gather(found[0] if found else None)[0]


def _trained(task: Task, training: Training, folder: Path) -> Run:
    run, _ = train(task, training, folder)
    if processes.is_main():
        add_runs(folder / f"{run.key}.json", [run])
        checkpoint_path(folder, run).unlink(missing_ok=True)
    return run

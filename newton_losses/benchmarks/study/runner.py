"""Runs a study. Each run is a file, so a study can stop and resume, and its parts can run apart."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from .. import processes
from ..storage import load_runs, save_runs
from ..task import Run, Task, Training, merit
from ..training import checkpoint_path, train
from .grid import Arm, Cell, Study

_LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)

# The run with these settings changed, or None if it is neither stored nor to be trained.
Obtain = Callable[..., Run | None]


@dataclass
class Outcome:
    """An arm's finished runs in a cell.

    Attributes:
        tuning: The runs on the tuning seed, by the candidate of the arm's own tuned setting.
        chosen: The settings that tuning chose.
        runs: The runs with those, by seed.
    """

    cell: Cell
    arm: Arm
    tuning: dict[float, Run] = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)
    runs: dict[int, Run] = field(default_factory=dict)


def validation_score(run: Run) -> float:
    """The kept model's validation metric."""
    return next((point[run.metric] for point in run.history if point["step"] == run.best_step), math.nan)


def validation_merit(run: Run) -> float:
    score = validation_score(run)
    return -math.inf if math.isnan(score) else merit(run.metric, score)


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
    outcome, base = (
        Outcome(cell, arm),
        replace(cell.training, steps=cell.training.steps * arm.length, **arm.training),
    )
    build = cache(lambda **options: cell.build(**cell.task | arm.task | options))

    def obtain(**changes: Any) -> Run | None:
        settings = outcome.chosen | changes
        task = build(**{key: value for key, value in settings.items() if not hasattr(base, key)})
        training = replace(base, **{key: value for key, value in settings.items() if hasattr(base, key)})
        run = _stored(task, training, folder)
        if run is None and name is not None:
            run = _trained(task, training, folder)
            announce(f"{name} ({', '.join(f'{key} {value:g}' for key, value in settings.items())})", run)
        return run

    on_tuning_seed = partial(obtain, seed=study.tuning_seed)
    if arm.tuned is not None:
        tried = {value: on_tuning_seed(**{arm.tuned: value}) for value in arm.candidates}
        outcome.tuning = {value: run for value, run in tried.items() if run is not None}
        if len(outcome.tuning) < len(tried):
            return outcome
        outcome.chosen[arm.tuned] = max(outcome.tuning, key=lambda x: validation_merit(outcome.tuning[x]))
    if study.tune_learning_rates:
        if (rate := _best_learning_rate(on_tuning_seed, base.learning_rate)) is None:
            return outcome
        outcome.chosen["learning_rate"] = rate
    seeds = study.seeds[: arm.most_seeds]
    outcome.runs = {seed: run for seed in seeds if (run := obtain(seed=seed)) is not None}
    return outcome


def _best_learning_rate(obtain: Obtain, best: float) -> float | None:
    """Climb the ladder of rates from `best`, until one validates better than both of its neighbours."""
    ladder = sorted({*_LEARNING_RATES, best})
    merits: dict[float, float] = {}
    while True:
        place = ladder.index(best)
        untried = [rate for rate in (best, *ladder[max(place - 1, 0) : place + 2]) if rate not in merits]
        if not untried:
            return best
        for rate in untried:
            if (run := obtain(learning_rate=rate)) is None:
                return None
            merits[rate] = validation_merit(run)
        best = max(merits, key=merits.__getitem__)


def _stored(task: Task, training: Training, folder: Path) -> Run | None:
    found = load_runs(folder / f"{Run.of(task, training).key}.json")
    return processes.gather(found[0] if found else None)[0]


def _trained(task: Task, training: Training, folder: Path) -> Run:
    run, _ = train(task, training, folder)
    if processes.is_main():
        save_runs(folder / f"{run.key}.json", [run])
        checkpoint_path(folder, run).unlink(missing_ok=True)
    return run

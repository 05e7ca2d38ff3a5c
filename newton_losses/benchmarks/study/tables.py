"""A study's results as Markdown."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np

from ..task import ERROR
from .runner import Outcome, validation_merit
from .statistics import collapsed, paired_test, scores, training_seconds

_LEGEND = """\
Test scores: the mean ± standard deviation over seeds. In brackets, the two-sided p of a paired t-test against
the arm named after "vs", uncorrected for the number of tests; "=" means the same score on every seed. A
dagger counts the runs that diverged or ended twice as bad as their best validation score."""
_SYMBOLS = {"damping": "λ", "clip": "norm", "temperature": "τ", "learning_rate": "rate"}

Cells = list[list[Outcome]]


def by_part(outcomes: Iterable[Outcome]) -> dict[str, Cells]:
    """The arms that have runs, grouped by part and then by cell."""
    parts: dict[str, Cells] = {}
    for (part, _), arms in groupby((o for o in outcomes if o.runs), lambda o: (o.cell.part, o.cell.label)):
        parts.setdefault(part, []).append(list(arms))
    return parts


def markdown(outcomes: Sequence[Outcome], seeds: int) -> str:
    sections = [f"# Study with {seeds} seeds", _LEGEND]
    for part, cells in by_part(outcomes).items():
        runs = [next(iter(cell[0].runs.values())) for cell in cells]
        data = " and ".join(dict.fromkeys(run.task["data"] for run in runs))
        sections += [
            f"## {part}: {runs[0].metric} on {data}",
            _table(cells, lambda outcome, cell: _score(outcome, cell, seeds)),
            *_best_with_best([outcome for cell in cells for outcome in cell]),
            "The seconds that a run trains for, and the settings that tuning chose:",
            _table(cells, _settings),
        ]
    return "\n\n".join(sections) + "\n"


def _table(cells: Cells, entry: Callable[[Outcome, dict[str, Outcome]], str]) -> str:
    arms = {outcome.arm.label: outcome.arm for cell in cells for outcome in cell}
    grid = [["", *(label + (f" (vs {arm.against})" if arm.against else "") for label, arm in arms.items())]]
    for cell in cells:
        found = {outcome.arm.label: outcome for outcome in cell}
        grid.append(
            [cell[0].cell.label, *(entry(found[label], found) if label in found else "" for label in arms)]
        )
    if len(arms) > len(cells):  # the longer side runs down the page
        grid = [list(column) for column in zip(*grid, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [grid[0], ["---"] * len(grid[0]), *grid[1:]])


def _mean_and_deviation(outcome: Outcome) -> str:
    values = np.array(list(scores(outcome).values()))
    is_error = next(iter(outcome.runs.values())).metric == ERROR
    text = format(values.mean(), ".3g" if is_error else ".1f")
    return text + (f" ± {values.std(ddof=1):{'.1g' if is_error else '.1f'}}" if len(values) > 1 else "")


def _significance(outcome: Outcome, other: Outcome) -> str:
    if scores(outcome) == scores(other):
        return " (=)"
    _, p = paired_test(scores(outcome), scores(other))
    return "" if math.isnan(p) else f" ({p:.2g})" if p >= 0.001 else " (<0.001)"


def _score(outcome: Outcome, cell: dict[str, Outcome], seeds: int) -> str:
    text = _mean_and_deviation(outcome)
    if outcome.arm.against in cell:
        text += _significance(outcome, cell[outcome.arm.against])
    if failures := sum(map(collapsed, outcome.runs.values())):
        text += f" †{failures}"
    return text + (f", {len(outcome.runs)} seeds" if len(outcome.runs) < seeds else "")


def _settings(outcome: Outcome, cell: dict[str, Outcome]) -> str:
    chosen = (f"{_SYMBOLS.get(name, name)} {value:g}" for name, value in outcome.chosen.items())
    return ", ".join([f"{training_seconds(outcome):.1f} s", *chosen])


def _best_with_best(outcomes: list[Outcome]) -> list[str]:
    """Our best arm in a part against the best of its controls, each picked by validation score."""
    sides = [[outcome for outcome in outcomes if outcome.arm.ours is side] for side in (True, False)]
    if not all(sides):
        return []
    ours, control = (
        max(side, key=lambda outcome: np.mean(list(map(validation_merit, outcome.runs.values()))))
        for side in sides
    )
    first, second = (
        f"{o.cell.label}, {o.arm.label}, scores {_mean_and_deviation(o)}" for o in (ours, control)
    )
    return [f"Our best by validation, {first}. The best control, {second}{_significance(ours, control)}."]

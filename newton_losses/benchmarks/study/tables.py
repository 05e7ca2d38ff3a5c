"""A study's results as Markdown."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from .grid import RECOMMENDED
from .runner import Outcome
from .statistics import collapsed, curve, paired_test, scores, seconds_to_reach

_LEGEND = """\
Test score at the best validation point: the mean ± standard deviation over seeds. In brackets, the two-sided
p of a paired t-test against the arm named after "vs", uncorrected for the number of tests. A dagger counts
the runs that diverged or ended below half of their best validation score."""


def by_part(outcomes: Iterable[Outcome]) -> dict[str, list[list[Outcome]]]:
    """The arms that have runs, grouped by part and then by cell."""
    parts: dict[str, list[list[Outcome]]] = {}
    for (part, _), arms in groupby((o for o in outcomes if o.runs), lambda o: (o.cell.part, o.cell.label)):
        parts.setdefault(part, []).append(list(arms))
    return parts


def markdown(outcomes: Sequence[Outcome], seeds: int) -> str:
    sections = [f"# Study with {seeds} seeds", _LEGEND]
    for part, cells in by_part(outcomes).items():
        run = next(iter(cells[0][0].runs.values()))
        sections += [f"## {part}: {run.metric} on {run.task['data']}", _scores_table(cells, seeds)]
        if rows := [row for arms in cells if (row := _verdict(arms))]:
            headings = ["", "best control", "margin over it", "margin over paper", "seconds to paper's score"]
            sections.append(_table(headings, rows))
    return "\n\n".join(sections) + "\n"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _scores_table(cells: list[list[Outcome]], seeds: int) -> str:
    arms = {outcome.arm.label: outcome.arm for cell in cells for outcome in cell}
    grid = [["", *(label + (f" (vs {arm.against})" if arm.against else "") for label, arm in arms.items())]]
    for cell in cells:
        found = {outcome.arm.label: outcome for outcome in cell}
        entries = (_entry(found[label], found, seeds) if label in found else "" for label in arms)
        grid.append([cell[0].cell.label, *entries])
    if len(arms) > len(cells):  # the longer side runs down the page
        grid = [list(column) for column in zip(*grid, strict=True)]
    return _table(grid[0], grid[1:])


def _entry(outcome: Outcome, cell: dict[str, Outcome], seeds: int) -> str:
    values = np.array(list(scores(outcome).values()))
    text = f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")
    if outcome.arm.against in cell:
        _, p = paired_test(scores(outcome), scores(cell[outcome.arm.against]))
        text += "" if math.isnan(p) else f" ({p:.2g})" if p >= 0.001 else " (<0.001)"
    if failures := sum(map(collapsed, outcome.runs.values())):
        text += f" †{failures}"
    if outcome.chosen is not None:
        text += f", {'λ' if outcome.arm.tuned == 'damping' else 'norm'} {outcome.chosen:g}"
    return text + (f", {len(values)} of {seeds} seeds" if len(values) < seeds else "")


def _verdict(arms: list[Outcome]) -> list[str]:
    """The recommended setting against the tuned arms and the stable loss alone."""
    ours = next((outcome for outcome in arms if outcome.arm.label == RECOMMENDED), None)
    controls = sorted(
        (outcome for outcome in arms if outcome.arm.tuned or outcome.arm.label == "stable"),
        key=lambda outcome: -np.mean(list(scores(outcome).values())),
    )
    paper = next((outcome for outcome in controls if outcome.arm.tuned == "damping"), None)
    if ours is None or paper is None:
        return []
    margins = ["{:+.1f} ({:.2g})".format(*paired_test(scores(ours), scores(o))) for o in (controls[0], paper)]
    runs = list(paper.runs.values())
    goal = curve(runs, runs[0].metric).mean(0).max()
    ours_time, paper_time = (
        f"{seconds_to_reach(o, goal):.1f}".replace("inf", "never") for o in (ours, paper)
    )
    times = f"{ours_time}, against {paper_time} for {paper.arm.label}"
    return [ours.cell.label, controls[0].arm.label, *margins, times]

"""A study's figures."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..figures import figure, use_log_scale
from ..task import ERROR
from .runner import Outcome, validation_score
from .statistics import confidence_radius, curve
from .tables import by_part

_COLUMNS = 4


def draw_study(out: Path, outcomes: Sequence[Outcome]) -> None:
    parts = by_part(outcomes)
    for part, cells in parts.items():
        _draw_curves(out / f"{part}.png", part, cells)
    if tuned := [arms for cells in parts.values() for arms in cells if any(map(_has_ablation, arms))]:
        _draw_ablation(out / "damping.png", tuned)


def _has_ablation(outcome: Outcome) -> bool:
    return outcome.arm.tuned == "damping"


@contextmanager
def _panels(path: Path, title: str, count: int) -> Iterator[list[Any]]:
    """`count` panels above one legend."""
    with figure(
        path, title, math.ceil(count / _COLUMNS), min(count, _COLUMNS), (3.4 if count > 1 else 7, 3.0)
    ) as axes:
        for spare in axes.flat[count:]:
            spare.set_axis_off()
        yield list(axes.flat[:count])
        lines = {line.get_label(): line for panel in axes.flat for line in panel.get_lines()}
        axes[0, 0].figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)


def _draw_curves(path: Path, part: str, cells: list[list[Outcome]]) -> None:
    labels = list(dict.fromkeys(outcome.arm.label for arms in cells for outcome in arms))
    with _panels(path, f"{part}: validation means with 95% intervals", len(cells)) as panels:
        for panel, arms in zip(panels, cells, strict=True):
            for outcome in arms:
                runs, index = list(outcome.runs.values()), labels.index(outcome.arm.label)
                colour, dashes = f"C{index % 10}", "--" if index >= 10 else "-"
                steps, values = curve(runs, "step").max(0) / outcome.arm.length, curve(runs, runs[0].metric)
                mean, radius = values.mean(0), confidence_radius(values)
                panel.plot(steps, mean, dashes, color=colour, label=outcome.arm.label)
                lowest = np.maximum(mean - radius, values.min(0) / 2)  # a log scale cannot show zero
                panel.fill_between(steps, lowest, mean + radius, color=colour, alpha=0.1, linewidth=0)
                panel.set(title=outcome.cell.label, xlabel="step", ylabel=runs[0].metric)
            if runs[0].metric == ERROR:
                use_log_scale(panel)


def _draw_ablation(path: Path, cells: list[list[Outcome]]) -> None:
    with _panels(path, "The paper's λ: validation score on the tuning seed", len(cells)) as panels:
        for panel, arms in zip(panels, cells, strict=True):
            for outcome in filter(_has_ablation, arms):
                runs = list(outcome.tuning.values())
                panel.semilogx(
                    list(outcome.tuning), list(map(validation_score, runs)), "o-", label=outcome.arm.label
                )
                panel.set(
                    title=f"{outcome.cell.part}, {outcome.cell.label}", xlabel="λ", ylabel=runs[0].metric
                )
            panel.xaxis.set_major_formatter("{x:g}")  # the default writes powers as mathematics
            panel.minorticks_off()

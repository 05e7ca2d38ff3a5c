"""Summaries of runs over seeds."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..task import ERROR, Run
from .runner import Outcome


def scores(outcome: Outcome) -> dict[int, float]:
    return {seed: run.test[run.metric] for seed, run in outcome.runs.items()}


def paired_test(ours: dict[int, float], other: dict[int, float]) -> tuple[float, float]:
    """The mean difference over the seeds that both have, and the two-sided p of Student's paired test."""
    differences = np.array([ours[seed] - other[seed] for seed in ours if seed in other])
    if len(differences) < 2:
        return math.nan, math.nan
    mean, error = differences.mean(), differences.std(ddof=1) / math.sqrt(len(differences))
    if error == 0:
        return mean, float(mean == 0)
    return mean, 2 * stats.t.sf(abs(mean) / error, len(differences) - 1)


def curve(runs: Sequence[Run], name: str) -> np.ndarray:
    """(runs, validations) of a recorded figure. A run that diverged keeps its last value."""
    length = max(len(run.history) for run in runs)
    values = [[point[name] for point in run.history] or [0.0] for run in runs]
    return np.array([(row + row[-1:] * length)[:length] for row in values])


def confidence_radius(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% interval of the mean along the first axis."""
    if len(values) < 2:
        return np.zeros(values.shape[1:])
    return stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))


def collapsed(run: Run) -> bool:
    """Whether the run diverged, or ended twice as bad as its best validation score."""
    if run.diverged:
        return True
    values = [point[run.metric] for point in run.history]
    return values[-1] > 2 * min(values) if run.metric == ERROR else values[-1] < max(values) / 2


def training_seconds(outcome: Outcome) -> float:
    """The median over the runs: processor time on the CPU, which other jobs disturb less."""
    runs = list(outcome.runs.values())
    return np.median(curve(runs, "cpu_seconds" if runs[0].training["device"] == "cpu" else "seconds")[:, -1])

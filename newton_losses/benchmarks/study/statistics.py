"""Summaries of runs over seeds."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from ..task import Run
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
    """Whether the run diverged, or ended below half of its best validation score."""
    values = [point[run.metric] for point in run.history]
    return run.diverged or values[-1] < max(values) / 2


def seconds_to_reach(outcome: Outcome, score: float) -> float:
    """Mean training time until the mean validation score first reaches `score`."""
    runs = list(outcome.runs.values())
    clock = "cpu_seconds" if runs[0].training["device"] == "cpu" else "seconds"
    reached = np.flatnonzero(curve(runs, runs[0].metric).mean(0) >= score)
    return curve(runs, clock).mean(0)[reached[0]] if len(reached) else math.inf

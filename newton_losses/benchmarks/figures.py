"""Figures, drawn when the plot extra is installed."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .storage import atomic_write
from .task import Run


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


@contextmanager
def figure(
    path: Path, title: str, rows: int, columns: int, panel: tuple[float, float] = (4.2, 3.2)
) -> Iterator[Any]:
    """Yield a (rows, columns) array of axes, then save them as a PNG. Text is never read as mathematics."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        canvas = Figure(figsize=(panel[0] * columns, panel[1] * rows + 0.3), layout="constrained")
        canvas.suptitle(title, wrap=True)
        yield canvas.subplots(rows, columns, squeeze=False)
        with atomic_write(path) as file:
            canvas.savefig(file, format="png", dpi=110)


def draw_curves(path: Path, title: str, runs: Sequence[Run]) -> None:
    """The wrapped loss's own value and each validation metric, against the step."""
    names = ["loss", *runs[0].test]
    with figure(path, title, 1, len(names)) as axes:
        for panel, name in zip(axes[0], names, strict=True):
            for run in runs:
                steps, values = ([point[key] for point in run.history] for key in ("step", name))
                panel.plot(steps, values, marker=".", label=run.label)
            panel.set(xlabel="step", ylabel="training loss" if name == "loss" else f"validation: {name}")
        axes[0, 0].legend(title="curvature", frameon=False)

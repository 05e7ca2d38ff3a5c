"""Figures, drawn when the plot extra is installed."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .storage import atomic_write
from .task import ERROR, Run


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


def use_log_scale(panel: Any) -> None:
    panel.set_yscale("log", nonpositive="mask")
    panel.yaxis.set_major_formatter("{x:g}")  # the default writes powers as mathematics
    panel.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")


def draw_curves(path: Path, title: str, runs: Mapping[str, Run]) -> None:
    """The wrapped loss's own value and each validation metric, against the step, for runs by their labels."""
    metrics = list(next(iter(runs.values())).test)
    with figure(path, title, 1, 1 + len(metrics)) as axes:
        for panel, name in zip(axes[0], ["loss", *metrics], strict=True):
            for label, run in runs.items():
                steps, values = ([point[key] for point in run.history] for key in ("step", name))
                panel.plot(steps, values, marker=".", label=label)
            panel.set(xlabel="step", ylabel="training loss" if name == "loss" else f"validation: {name}")
            if ERROR in metrics:
                use_log_scale(panel)
        axes[0, 0].legend(frameon=False)

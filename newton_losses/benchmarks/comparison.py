"""Trains one task several ways, and reports the runs side by side."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.table import Table
from rich.text import Text
from torch import nn

from . import processes
from .figures import can_plot, draw_curves
from .storage import add_runs, load_runs
from .task import Run, Task, Training
from .training import checkpoint_path, train

console = Console(markup=False, highlight=False, emoji=False)


def progress_bars() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=not processes.is_main())


def compare(task: Task, trainings: Sequence[Training], out: Path) -> list[tuple[Run, nn.Module]]:
    """Train, print a table, and write `results.json` and `curves.png` into `out`.

    Returns each run with its best model. Under torchrun the other processes get an empty list, so that only
    the main one goes on to write.
    """
    results_path = out / "results.json"
    out.mkdir(parents=True, exist_ok=True)
    load_runs(results_path)  # a foreign file should stop us now, not after training
    with processes.joined(trainings[0].device):
        with progress_bars() as bars:
            results = []
            for training in trainings:
                bar = bars.add_task(training.label, total=training.steps)
                results.append(train(task, training, out, partial(_show_step, bars, bar)))
                if not results[-1][0].diverged:
                    _show_step(bars, bar, training.steps)
        if not processes.is_main():
            return []
    runs = [run for run, _ in results]
    add_runs(results_path, runs)
    for run in runs:
        checkpoint_path(out, run).unlink(missing_ok=True)
    console.print(_table(task.title, runs))
    console.print(f"Results: {results_path}", soft_wrap=True)
    if can_plot():
        draw_curves(out / "curves.png", task.title, runs)
        console.print(f"Curves:  {out / 'curves.png'}", soft_wrap=True)
    else:
        console.print("Install the plot extra (matplotlib) for training curves.")
    return results


def _show_step(bars: Progress, bar: TaskID, step: int) -> None:
    bars.update(bar, completed=step)


def _table(title: str, runs: Sequence[Run]) -> Table:
    table = Table("curvature", title=Text(title), caption="test scores at the best validation point")
    for name in [*runs[0].test, "loss", "seconds"]:
        table.add_column(name, justify="right")
    for run in runs:
        last = run.history[-1] if run.history else None
        table.add_row(
            run.label + (" (diverged)" if run.diverged else ""),
            *(f"{value:.4g}" for value in run.test.values()),
            *((f"{last['loss']:.4g}", f"{last['seconds']:.1f}") if last else ("", "")),
        )
    return table

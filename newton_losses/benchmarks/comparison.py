"""Trains one task several ways, and reports the runs side by side."""

from collections.abc import Callable, Mapping, Sequence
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
    """`compare_rows` for one task under several curvatures."""
    return compare_rows(task.title, {training.label: (task, training) for training in trainings}, out)


def compare_rows(
    title: str,
    rows: Mapping[str, tuple[Task, Training]],
    out: Path,
    save_models: Callable[[list[tuple[Run, nn.Module]]], None] | None = None,
) -> list[tuple[Run, nn.Module]]:
    """Train each labelled row, print a table, and write `results.json` and `curves.png` into `out`.

    Returns each run with its kept model. Under torchrun the other processes get an empty list, so that only
    the main one goes on to write. The checkpoints stay until all is written, by `save_models` too, so a
    failed write costs no training.
    """
    results_path = out / "results.json"
    out.mkdir(parents=True, exist_ok=True)
    load_runs(results_path)  # a foreign file should stop us now, not after training
    _, first = next(iter(rows.values()))
    with processes.joined(first.device):
        with progress_bars() as bars:
            results = []
            for label, (task, training) in rows.items():
                bar = bars.add_task(label, total=training.steps)
                results.append(train(task, training, out, partial(_show_step, bars, bar)))
                if not results[-1][0].diverged:
                    _show_step(bars, bar, training.steps)
        if not processes.is_main():
            return []
    runs = {label: run for label, (run, _) in zip(rows, results, strict=True)}
    add_runs(results_path, runs.values())
    console.print(_table(title, runs, first.keep))
    console.print(f"Results: {results_path}", soft_wrap=True)
    if save_models is not None:
        save_models(results)
    if can_plot():
        draw_curves(out / "curves.png", title, runs)
        console.print(f"Curves:  {out / 'curves.png'}", soft_wrap=True)
    else:
        console.print("Install the plot extra (matplotlib) for training curves.")
    for run in runs.values():
        checkpoint_path(out, run).unlink(missing_ok=True)
    return results


def _show_step(bars: Progress, bar: TaskID, step: int) -> None:
    bars.update(bar, completed=step)


def _table(title: str, runs: Mapping[str, Run], keep: str) -> Table:
    moment = "at the best validation point" if keep == "best" else "after the last step"
    table = Table("", title=Text(title), caption=f"test scores {moment}")
    for name in [*next(iter(runs.values())).test, "loss", "seconds"]:
        table.add_column(name, justify="right")
    for label, run in runs.items():
        last = run.history[-1] if run.history else None
        table.add_row(
            label + (" (diverged)" if run.diverged else ""),
            *(f"{value:.4g}" for value in run.test.values()),
            *((f"{last['loss']:.4g}", f"{last['seconds']:.1f}") if last else ("", "")),
        )
    return table

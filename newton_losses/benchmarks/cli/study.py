"""newton-losses study"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..task import Run
from . import options


def study(
    preset: Annotated[
        Literal["small", "paper"], typer.Option(help="small fits two cores; paper needs a GPU.")
    ] = "small",
    only: Annotated[
        list[str] | None,
        typer.Option(help="Train only where 'part / method / arm' contains this, as in ranking-10 or paths."),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="Keep only these methods, such as SoftSort.")
    ] = None,
    curvature: Annotated[
        list[options.CurvatureName] | None, typer.Option(help="Replace the arms by a grid of these.")
    ] = None,
    damping: Annotated[
        list[str] | None, typer.Option(help="The grid's dampings.", show_default="auto")
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Test seeds.", show_default="10", min=1, max=1000)] = None,
    steps: Annotated[int | None, typer.Option(help="Adam steps.", show_default="the preset's", min=1)] = None,
    data: options.DigitsSource = None,
    maps: Annotated[
        str | None, typer.Option(help="Folder of the Warcraft maps.", show_default="synthetic terrain")
    ] = None,
    report_only: Annotated[bool, typer.Option("--report-only", help="Train nothing.")] = False,
    device: options.Device = "cpu",
    out: options.Out = Path("runs/study"),
) -> None:
    """Compare methods, curvatures and dampings over seeds. Run it again to resume."""
    from rich.markdown import Markdown

    from .. import processes
    from ..comparison import console
    from ..figures import can_plot
    from ..storage import atomic_write
    from ..study.plots import draw_study
    from ..study.presets import adjusted, grid_arms, preset_study
    from ..study.runner import run_study
    from ..study.tables import markdown

    arms = None
    if curvature or damping:
        names = options.curvature_names(curvature or ["fisher", "hessian"])
        arms = grid_arms(names, [options.parse_damping(text) for text in damping or ["auto"]])
    plan = adjusted(
        preset_study(preset, data, maps), methods=method or (), arms=arms, steps=steps, device=device
    )
    plan = replace(plan, seeds=range(seeds)) if seeds else plan

    def selected(name: str) -> bool:
        return not report_only and any(text in name for text in only or [""])

    def announce(name: str, run: Run) -> None:
        if processes.is_main():
            console.print(f"{name}: {run.test[run.metric]:.3g} {run.metric}", soft_wrap=True)

    with processes.joined(device):
        outcomes = list(run_study(plan, out, selected, announce))
        if not processes.is_main():
            return
    if not any(outcome.runs for outcome in outcomes):
        raise ValueError(f"nothing was selected to train, and {out} holds no run of this study")
    report = markdown(outcomes, len(plan.seeds))
    with atomic_write(out / "report.md") as file:
        file.write(report.encode())
    if can_plot():
        draw_study(out, outcomes)
    console.print(Markdown(report))
    console.print(f"Report: {out / 'report.md'}", soft_wrap=True)

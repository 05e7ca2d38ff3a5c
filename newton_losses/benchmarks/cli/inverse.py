"""newton-losses inverse"""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..task import Training
from . import options


def inverse(
    problem: Annotated[
        Literal["poisson", "darcy", "deblur"],
        typer.Option(help="A differential equation, or blurred digits."),
    ] = "poisson",
    dims: Annotated[
        int | None, typer.Option(help="The equation's dimensions.", show_default="1", min=1, max=2)
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(help="Its points along a side.", show_default="32; 16 in two dimensions", min=2),
    ] = None,
    noise: Annotated[
        float | None, typer.Option(help="Deviation of the noise on blurred pixels.", show_default="0", min=0)
    ] = None,
    curvature: options.Curvatures = None,
    damping: options.Damping = "auto",
    data: options.DigitsSource = None,
    steps: options.Steps = 1500,
    batch: options.Batch = 64,
    learning_rate: options.LearningRate = 1e-2,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: options.Out = Path("runs/inverse"),
) -> None:
    """Learn to solve an equation from its residual alone, and report the error against the true solutions."""
    from ..comparison import compare, console
    from ..figures import can_plot
    from ..inverse.drawing import draw_solutions
    from ..inverse.inverse_task import InverseTask

    if not math.isfinite(noise or 0):
        raise typer.BadParameter("must be a finite number", param_hint="--noise")
    task = InverseTask(problem, dims=dims, size=size, noise=noise, data=data, batch=batch)
    # Picking a checkpoint by its error would let the solutions into training.
    base = Training(steps, learning_rate, seed=seed, device=device, anneal=True, keep="last")
    results = compare(task, options.trainings(base, curvature, damping, ("none", "hessian")), out)
    if results and can_plot():
        models = {f"curvature: {run.label}": model for run, model in results}
        draw_solutions(out / "solutions.png", task.title, task.problem, models)
        console.print(f"Fields:  {out / 'solutions.png'}", soft_wrap=True)

"""newton-losses sort"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from newton_algorithms.sorting._methods import DISTRIBUTIONS, METHODS

from ..digits.losses import CONTROLS, SORTING_LOSSES
from ..task import Training
from . import options

Loss: Any = options.choices([*SORTING_LOSSES, *CONTROLS])
_METHODS = options.listed(name for name, method in METHODS.items() if method.has_matrix)


def sort(
    method: Annotated[str, typer.Option(help=f"{_METHODS}.")] = "odd_even",
    distribution: Annotated[
        str, typer.Option(help=f"The networks' comparator: {options.listed(DISTRIBUTIONS)}.")
    ] = "cauchy",
    temperature: Annotated[
        float | None, typer.Option(help="Softness.", show_default="as published", callback=options.positive)
    ] = None,
    n: Annotated[int, typer.Option("--n", help="Numbers in a list.", min=2)] = 5,
    loss: Annotated[
        Loss,
        typer.Option(help="naive is the published float32 cross-entropy. The last three use no sort."),
    ] = "stable",
    curvature: options.Curvatures = None,
    damping: options.Damping = "auto",
    data: options.DigitsSource = None,
    model: Annotated[Literal["small", "cnn"], typer.Option(help="cnn is the published network.")] = "small",
    steps: options.Steps = 2000,
    batch: options.Batch = 50,
    learning_rate: options.LearningRate = 3e-3,
    anneal: Annotated[
        bool, typer.Option("--anneal", help="Let the rate fall to zero over the second half.")
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: options.Out = Path("runs/sort"),
) -> None:
    """Learn to rank four-digit numbers from their images, supervised only by their order."""
    from ..comparison import compare
    from ..digits.sort_task import SortTask

    task = SortTask(
        data=data,
        method=method.replace("-", "_"),
        distribution=distribution.replace("-", "_"),
        temperature=temperature,
        n=n,
        loss=loss.name,
        model=model,
        batch=batch,
    )
    base = Training(steps, learning_rate, seed=seed, device=device, anneal=anneal)
    compare(task, options.trainings(base, curvature, damping), out)

"""newton-losses path"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..paths.losses import DISTANCES, METHODS, WITHOUT_HESSIAN
from ..task import Training
from . import options

Method: Any = options.choices(METHODS)
Distance: Any = options.choices(DISTANCES)

# The published schedule: epochs 30 and 40 of 50.
DECAY_AT = (0.6, 0.8)
LEARNING_RATES = {"small": 1e-2, "resnet": 1e-3}


def path(
    method: Annotated[Method, typer.Option(help="How gradients pass the solver.")] = "fenchel-young",
    loss: Annotated[
        Distance | None,
        typer.Option(help="Distance between paths.", show_default="l2; l1 for blackbox and imle"),
    ] = None,
    loop: Annotated[
        Literal["for", "while"] | None, typer.Option(help="Bellman-Ford's loop.", show_default="for")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="Softness of route and bellman-ford.",
            show_default="0.1; 0.02 for route",
            callback=options.positive,
        ),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="Perturbations per map.", show_default="10; 1 for imle", min=1)
    ] = None,
    sigma: Annotated[
        float | None, typer.Option(help="Their scale.", show_default="0.1", callback=options.positive)
    ] = None,
    curvature: options.Curvatures = None,
    damping: options.Damping = "auto",
    data: Annotated[
        Path | None,
        typer.Option(help="Folder of the unpacked Warcraft maps.", show_default="synthetic terrain"),
    ] = None,
    size: Annotated[
        int, typer.Option(help="Cells along a side: 12, 18, 24 or 30 as published.", min=2, max=48)
    ] = 12,
    model: Annotated[
        Literal["small", "resnet"], typer.Option(help="resnet is the published network.")
    ] = "small",
    steps: options.Steps = 800,
    batch: options.Batch = 70,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            help="Adam's first learning rate.",
            show_default="0.01; 0.001 for resnet",
            callback=options.positive,
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: options.Out = Path("runs/path"),
) -> None:
    """Learn terrain costs from images of maps, supervised only by their shortest paths."""
    from ..comparison import compare, console
    from ..figures import can_plot
    from ..paths.drawing import draw_maps
    from ..paths.path_task import PathTask

    if method in WITHOUT_HESSIAN and "hessian" in (curvature or ()):
        raise typer.BadParameter(f"{method} has no Hessian; use fisher", param_hint="--curvature")
    task = PathTask(
        data=data,
        size=size,
        method=method.name,
        loss=loss and loss.name,
        loop=loop,
        temperature=temperature,
        samples=samples,
        sigma=sigma,
        model=model,
        batch=batch,
    )
    base = Training(
        steps, learning_rate or LEARNING_RATES[model], decay_at=DECAY_AT, seed=seed, device=device
    )
    # Bellman-Ford's Hessian takes a pass per cell, so it runs only on request.
    default = ("none", "fisher") + (() if method in (*WITHOUT_HESSIAN, "bellman-ford") else ("hessian",))
    results = compare(task, options.trainings(base, curvature, damping, default), out)
    if results and can_plot():
        run, network = results[-1]
        draw_maps(
            out / "maps.png", f"{task.title}, curvature: {run.label}", task.maps.splits["test"], network
        )
        console.print(f"Maps:    {out / 'maps.png'}", soft_wrap=True)

"""The options that the training commands share."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..._curvature import CURVATURES
from ..task import Training


def choices(names: Iterable[str]) -> Any:
    """The type of an option that takes one of a table's names, spelt with hyphens."""
    return StrEnum("Choice", {name: name.replace("_", "-") for name in names})


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}"


CurvatureName: Any = choices(["none", *CURVATURES])


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a positive number")
    return value


def parse_damping(text: str) -> float | str:
    if text == "auto":
        return text
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise typer.BadParameter(
        f"must be auto or a number that is not negative; got {text}", param_hint="--damping"
    )


def _check_damping(text: str) -> str:
    parse_damping(text)
    return text


def curvature_names(curvatures: Iterable[str]) -> list[str]:
    """As the library spells them, each once."""
    return list(dict.fromkeys(str(name).replace("-", "_") for name in curvatures))


def _check_device(name: str) -> str:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(f"{name} is not available: {str(error).splitlines()[0]}") from error
    return name


Curvatures = Annotated[
    list[CurvatureName] | None,
    typer.Option("--curvature", help="Repeat it to compare several.", show_default="a comparison"),
]
Damping = Annotated[str, typer.Option(help="auto, or the paper's lambda.", callback=_check_damping)]
DigitsSource = Annotated[
    str | None,
    typer.Option(help="A folder of MNIST's files, or mnist to download them.", show_default="bundled digits"),
]
Steps = Annotated[int, typer.Option(help="Adam steps.", min=1)]
LearningRate = Annotated[float, typer.Option(help="Adam's learning rate.", callback=positive)]
Batch = Annotated[int, typer.Option(help="Samples in a step, over all processes.", min=1)]
Seed = Annotated[int, typer.Option(help="Seeds the model, the batches and any noise.", min=0, max=2**32)]
Device = Annotated[str, typer.Option(help="A torch device, such as cpu or cuda.", callback=_check_device)]
Out = Annotated[Path, typer.Option(help="Folder for results, figures and checkpoints.", file_okay=False)]


def trainings(
    base: Training,
    curvatures: list[CurvatureName] | None,
    damping: str,
    default: tuple[str, ...] = ("none", "fisher", "hessian"),
) -> list[Training]:
    """`base` under each curvature that was asked for, or else under each of `default`."""
    names, value = curvature_names(curvatures or default), parse_damping(damping)
    return [replace(base, curvature=name, damping="auto" if name == "none" else value) for name in names]

"""newton-losses speed"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .options import Device


class Area(StrEnum):
    WRAPPER = "wrapper"
    SORTING = "sorting"
    PATHS = "paths"
    LINALG = "linalg"


def speed(
    areas: Annotated[list[Area] | None, typer.Argument(help="What to time.", show_default="all")] = None,
    wide: Annotated[bool, typer.Option("--wide", help="Sweep sizes, dtypes and layouts instead.")] = False,
    memory: Annotated[bool, typer.Option("--memory", help="Measure peak memory in place of time.")] = False,
    match: Annotated[str, typer.Option(help="Only the operations whose name contains this.")] = "",
    device: Device = "cpu",
    threads: Annotated[int | None, typer.Option(help="CPU threads.", show_default="torch's", min=1)] = None,
    out: Annotated[Path | None, typer.Option(help="Folder for the figures as JSON.", file_okay=False)] = None,
) -> None:
    """Time each operation beside its peer, in alternation, through the public API."""
    import torch

    from ..speed.report import report

    if threads is not None and threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    report(
        [str(area) for area in areas or Area],
        torch.device(device),
        wide=wide,
        memory=memory,
        match=match,
        out=out,
    )

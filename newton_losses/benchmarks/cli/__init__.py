"""The command line. A command imports its heavy dependencies when it runs, so that --help is quick."""

import io
import sys

import typer

from .demo import demo
from .inverse import inverse
from .path import path
from .rank import rank
from .sort import sort
from .speed import speed
from .study import study

app = typer.Typer(
    help="Benchmarks of Newton losses on sorting, shortest paths and inverse problems.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, sort, path, inverse, rank, study, speed):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter, as cp1252 lacks λ
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="newton-losses")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"Error: {error}")

"""Imports run one way, and importing the wrapper stays light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(folder):
    """The absolute names that each file under `folder` imports."""
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts).removeprefix("algorithms.")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", ["newton_losses", "algorithms", "examples", "tests"])
def test_nothing_imports_the_second_copy(folder):
    assert not [path for path, name in imports(folder) if name.split(".")[0] == "algorithms"]


def test_only_the_benchmarks_use_both_packages():
    assert not [path for path, name in imports("algorithms") if name.startswith("newton_losses")]
    outside = ("newton_algorithms", "newton_losses.benchmarks")
    users = {
        path.relative_to(ROOT).parts[1] for path, name in imports("newton_losses") if name.startswith(outside)
    }
    assert users == {"benchmarks", "__main__.py"}


def test_linalg_imports_nothing_above_it():
    ours = [name for _, name in imports("newton_losses/linalg") if name.startswith("newton_")]
    assert all(name.startswith("newton_losses.linalg.") for name in ours)


def test_the_wrapper_and_the_help_load_nothing_heavier_than_torch():
    code = "import sys, newton_losses, newton_losses.benchmarks.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert not {"numba", "scipy", "sklearn", "networkx", "matplotlib", "torch._dynamo"} & set(loaded.split())

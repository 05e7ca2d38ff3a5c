"""Imports run one way, and importing the wrapper stays light."""

import ast
import re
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
    ours = [name for _, name in imports("algorithms") if name.startswith("newton_losses")]
    assert all(name.startswith("newton_losses._core.") for name in ours)
    outside = ("newton_algorithms", "newton_losses.benchmarks")
    users = {
        path.relative_to(ROOT).parts[1] for path, name in imports("newton_losses") if name.startswith(outside)
    }
    assert users == {"benchmarks", "__main__.py"}


def test_linalg_imports_nothing_above_it():
    ours = [name for _, name in imports("newton_losses/linalg") if name.startswith("newton_")]
    assert all(name.startswith(("newton_losses.linalg.", "newton_losses._core.")) for name in ours)


def test_the_core_imports_nothing_above_it():
    ours = [name for _, name in imports("newton_losses/_core") if name.startswith("newton_")]
    assert all(name.startswith("newton_losses._core.") for name in ours)


def test_no_loss_or_operator_of_sorting_knows_numpy_or_a_back_end():
    users = {
        path.name
        for path, name in imports("algorithms/newton_algorithms/sorting")
        if "_numba" not in path.parts and {"numpy", "numba", "_numba"} & set(name.split("."))
    }
    assert users == {"_wiring.py"}


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"(torch|forward_ad)(\.\w+)*\._[A-Za-z]", "torch_private.py"),
        (r"njit", "launcher.py"),
        (r"torch\.library\.", "operators.py"),
    ],
)
def test_one_file_talks_to_each_part_of_the_runtime(pattern, home):
    paths = [path for folder in ("algorithms", "newton_losses") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))] == [home]


def test_the_packages_and_the_help_load_nothing_heavier_than_torch():
    tables = "newton_losses.benchmarks.ranking.losses, newton_losses.benchmarks.paths.losses"
    code = f"import sys, newton_algorithms, newton_losses.benchmarks.cli, {tables}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert not {"numba", "scipy", "sklearn", "networkx", "matplotlib", "torch._dynamo"} & set(loaded.split())

import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def table(monkeypatch, capsys):
    """Runs an example, and returns the rows of the table that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # it would outlast the test
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]

    return run


def test_the_root_flattens_the_covariance(table):
    rows = table("covariance_pooling.py", "--seeds", 1, "--steps", 2)
    assert [float(after) > float(before) for _, _, before, after, _ in rows] == [True] * 5 + [False]


def test_whitening_survives_with_the_default_backward(table):
    rows = table("zca_survival.py", "--seeds", 1, "--steps", 2)
    assert [cell[:3] for row in rows if "exact" in row[1] for cell in row[2:]] == ["1/1"] * 10


def test_a_newton_loss_keeps_the_sharpness_of_the_network(table, tmp_path):
    rows = table("edge_of_stability.py", "--steps", 20, "--out", tmp_path / "figure.png")
    assert [float(row[2]) for row in rows if row[1] == "Newton"] == pytest.approx(
        [3 * 10 ** (4 / 3)] * 3, rel=1e-3
    )
    assert (tmp_path / "figure.png").exists()

import json
import sys

import pytest

from newton_losses.benchmarks.cli import main
from newton_losses.benchmarks.storage import load_runs


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs the real entry point, and returns its exit status and all that it said."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["newton-losses", *line.split(), f"--out={tmp_path}"])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr()) + str(stop.value.code)

    return run


def test_sort_learns_under_each_curvature(command, tmp_path):
    status, said = command("sort --steps 100 --n 3 --batch 20")
    runs = load_runs(tmp_path / "results.json")
    assert status == 0
    assert [run.label for run in runs] == ["none", "fisher", "hessian"]
    assert all(run.test["lists right %"] > 50 and run.label in said for run in runs)  # chance is 17
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options", ["", "--problem darcy --dims 2 --size 5", "--problem deblur --noise 0.01"]
)
def test_inverse_reports_and_draws(command, tmp_path, options):
    status, said = command(f"inverse --steps 20 {options}")
    runs = load_runs(tmp_path / "results.json")
    assert status == 0
    assert [(run.label, run.best_step) for run in runs] == [("none", 20), ("hessian", 20)]
    assert all(f"{run.test['relative error']:.4g}" in said for run in runs)
    assert (tmp_path / "solutions.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_shows_both_tasks(command, tmp_path):
    status, said = command("demo --steps 3")
    assert status == 0
    assert [len(load_runs(tmp_path / name / "results.json")) for name in ("sort", "inverse")] == [4, 2]
    assert "our stable loss" in said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sort --method quick", "neural_sort"),
        ("sort --damping -1", "--damping"),
        ("sort --n 1", "--n"),
        ("sort --device abacus", "not available"),
        ("sort --data no/such/folder", "not a folder"),
        ("sort --loss naive --method bitonic", "power of two"),
        ("inverse --noise 0.1", "poisson takes no noise"),
        ("inverse --problem deblur --size 9", "deblur takes no size"),
        ("inverse --problem deblur --noise nan", "--noise"),
        ("inverse --dims 2 --size 500", "64 at most"),
        ("study --method quick", "NeuralSort"),
        ("study --method Cauchy --report-only", "holds no run"),
        ("speed wrapper --match nothing", "nothing"),
    ],
)
def test_bad_input_is_named(command, line, cause):
    status, said = command(line)
    assert status != 0
    assert cause in said


def test_speed_reports_both_sides(command, tmp_path):
    status, said = command("speed wrapper --match fisher")
    (case,) = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert status == 0
    assert f"{case['peer_ms'] / case['ours_ms']:.3g}" in said

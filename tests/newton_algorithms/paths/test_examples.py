import re
import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[3] / "examples"


def percentages(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", command.split())
    runpy.run_path(str(EXAMPLES / command.split()[0]), run_name="__main__")
    return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]


def test_edge_costs_are_learned(monkeypatch, capsys):
    before, after = percentages("learn_edge_costs.py --steps 150", monkeypatch, capsys)
    assert after > before + 20


def test_assignments_are_learned_under_each_curvature(monkeypatch, capsys):
    scores = percentages("newton_assignment.py --steps 60", monkeypatch, capsys)
    assert len(scores) == 3
    assert min(scores) > 20  # chance is 1 in 720


def test_generated_mazes_are_learned(monkeypatch, capsys):
    before, *_, after = percentages("mazes.py --epochs 3", monkeypatch, capsys)
    assert before < 50
    assert after > 80


def test_mazes_are_read_from_a_file(monkeypatch, capsys, tmp_path):
    free, goals = np.ones((4, 1, 6), bool), np.zeros((4, 2), np.int16)  # in a corridor every path is optimal
    arrays = {"free": free, "goal": goals}
    monkeypatch.chdir(tmp_path)
    np.savez(
        "mazes.npz", **{f"{s}_{k}": x for s in ("train", "validation", "test") for k, x in arrays.items()}
    )
    assert percentages("mazes.py mazes.npz --epochs 1", monkeypatch, capsys) == [100, 100, 100]


def test_training_for_the_decision_beats_least_squares(monkeypatch, capsys):
    least_squares, *others = percentages("pyepo_grid.py --seeds 2 --without-pyepo", monkeypatch, capsys)
    assert len(others) == 2
    assert max(others) < least_squares - 2


def test_a_road_network_is_learned(monkeypatch, capsys):
    before, route, sampled = percentages("road_network.py --nodes 200 --steps 100", monkeypatch, capsys)
    assert before < 50
    assert route > max(90, sampled - 2)

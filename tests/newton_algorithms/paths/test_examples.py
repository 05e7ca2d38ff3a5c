import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def percentages(name, steps, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--steps", str(steps)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]


def test_edge_costs_are_learned(monkeypatch, capsys):
    before, after = percentages("learn_edge_costs.py", 150, monkeypatch, capsys)
    assert after > before + 20


def test_assignments_are_learned_under_each_curvature(monkeypatch, capsys):
    scores = percentages("newton_assignment.py", 60, monkeypatch, capsys)
    assert len(scores) == 3
    assert min(scores) > 20  # chance is 1 in 720

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from typer.testing import CliRunner

from newton_losses.benchmarks.cli import app
from newton_losses.benchmarks.digits.classify_task import ClassifyTask
from newton_losses.benchmarks.study.grid import Arm, Cell, Study
from newton_losses.benchmarks.study.plots import draw_study
from newton_losses.benchmarks.study.presets import preset_study
from newton_losses.benchmarks.study.runner import run_study
from newton_losses.benchmarks.study.statistics import confidence_radius, paired_test, scores
from newton_losses.benchmarks.study.tables import markdown
from newton_losses.benchmarks.task import Training


def test_statistics_equal_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    found = paired_test(dict(enumerate(a)), dict(enumerate(b[:5])))
    assert found == pytest.approx(((a - b)[:5].mean(), stats.ttest_rel(a[:5], b[:5]).pvalue))
    assert paired_test({0: 1, 1: 2}, {0: 1, 1: 2}) == (0, 1)
    assert a.mean() + confidence_radius(a) == pytest.approx(
        stats.ttest_1samp(a, 0).confidence_interval().high
    )


def test_a_study_tunes_on_its_own_seed_and_resumes(tmp_path, monkeypatch):
    arms = [
        Arm("stable"),
        Arm("paper", {}, {"curvature": "fisher"}, "damping", (1e30, 1.0), "stable"),
        Arm("recommended", {}, {"learning_rate": 0.02}),
    ]
    study = Study([Cell("part", "cell", ClassifyTask, {}, Training(20, 0.01, evaluations=2), arms)], range(2))
    trained = []

    def run(selected):
        return list(run_study(study, tmp_path, selected, lambda _, run: trained.append(run.training["seed"])))

    assert [len(outcome.runs) for outcome in run(lambda name: "stable" in name)] == [2, 0, 0]
    outcomes = run(lambda name: True)
    assert trained == [0, 1, 1000, 1000, 0, 1, 0, 1]
    assert outcomes[1].chosen == 1.0
    report = markdown(outcomes, 2)
    assert markdown(run(lambda name: True), 2) == report
    assert len(trained) == 8
    values = list(scores(outcomes[0]).values())
    assert f"| stable | {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f} |" in report
    assert "margin over paper" in report
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (save(self, *a, **k), drawn.append(self)))
    draw_study(tmp_path, outcomes)
    assert "1000" in [label.get_text() for label in drawn[-1].axes[0].get_xticklabels()]
    assert {path.name for path in tmp_path.glob("*.png")} == {"part.png", "damping.png"}


def test_the_paper_preset_is_the_published_protocol():
    study = preset_study("paper", None, None)
    ranking = study.cells[0]
    assert (len(study.seeds), ranking.training.steps, ranking.task["batch"]) == (10, 100_000, 100)
    assert len(study.cells) == 2 * 4 + 4 + 3 * 3 + 1


def test_a_grid_from_the_command_line(tmp_path):
    grid = "--method softsort --only ranking-5 --curvature fisher --damping auto --damping 0.1"
    result = CliRunner().invoke(app, ["study", *grid.split(), "--seeds=2", "--steps=2", f"--out={tmp_path}"])
    assert result.exit_code == 0, result.output
    assert len(list((tmp_path / "runs").iterdir())) == 3 * 2
    assert "fisher, λ = 0.1 (vs plain)" in (tmp_path / "report.md").read_text(encoding="utf-8")

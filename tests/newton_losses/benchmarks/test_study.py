import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from typer.testing import CliRunner

from newton_losses.benchmarks.cli import app
from newton_losses.benchmarks.digits.classify_task import ClassifyTask
from newton_losses.benchmarks.inverse.inverse_task import InverseTask
from newton_losses.benchmarks.storage import load_runs
from newton_losses.benchmarks.study.grid import Arm, Cell, Study
from newton_losses.benchmarks.study.plots import draw_study
from newton_losses.benchmarks.study.presets import preset_study
from newton_losses.benchmarks.study.runner import run_study, validation_score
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
        Arm("recommended", {}, {"learning_rate": 0.02}, ours=True),
    ]
    study = Study([Cell("part", "cell", ClassifyTask, {}, Training(20, 0.01, evaluations=2), arms)], range(2))
    trained = []

    def run(selected):
        return list(run_study(study, tmp_path, selected, lambda _, run: trained.append(run.training["seed"])))

    assert [len(outcome.runs) for outcome in run(lambda name: "stable" in name)] == [2, 0, 0]
    outcomes = run(lambda name: True)
    assert trained == [0, 1, 1000, 1000, 0, 1, 0, 1]
    assert outcomes[1].chosen == {"damping": 1.0}
    report = markdown(outcomes, 2)
    assert markdown(run(lambda name: True), 2) == report
    assert len(trained) == 8
    values = list(scores(outcomes[0]).values())
    assert f"| stable | {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f} |" in report
    assert "Our best by validation, cell, recommended" in report
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (save(self, *a, **k), drawn.append(self)))
    draw_study(tmp_path, outcomes)
    assert "1000" in [label.get_text() for label in drawn[-1].axes[0].get_xticklabels()]
    assert {path.name for path in tmp_path.glob("*.png")} == {"part.png", "damping.png"}


def test_every_arm_climbs_to_its_best_learning_rate(tmp_path):
    arms = [
        Arm("true", {"supervised": True}, tuned="batch", candidates=(1, 32)),
        Arm("soap", {"supervised": True}, {"optimizer": "soap"}, most_seeds=1, length=2),
    ]
    cell = Cell(
        "part", "cell", InverseTask, {"size": 8}, Training(10, 1e-3, evaluations=1, keep="last"), arms
    )
    trained = []
    study = Study([cell], range(2), tune_learning_rates=True)
    outcomes = list(run_study(study, tmp_path, lambda _: True, lambda _, run: trained.append(run)))
    assert [[run.training["steps"] for run in outcome.runs.values()] for outcome in outcomes] == [
        [10, 10],
        [20],
    ]
    assert outcomes[0].chosen["batch"] == 32
    for outcome in outcomes:
        kept = outcome.runs[0]
        errors = {
            run.training["learning_rate"]: validation_score(run)
            for run in trained
            if run.task == kept.task
            and (run.training["seed"], run.training["steps"]) == (1000, kept.training["steps"])
        }
        assert 1e-3 < kept.training["learning_rate"] == min(errors, key=errors.get) < max(errors)


def test_the_paper_preset_is_the_published_protocol():
    study = preset_study("paper", None, None)
    ranking = study.cells[0]
    assert (len(study.seeds), ranking.training.steps, ranking.task["batch"]) == (10, 100_000, 100)
    assert len(study.cells) == 2 * (4 + 1) + 4 + 3 * 3 + 1 + 8
    assert not study.tune_learning_rates
    assert all(arm.most_seeds is None for cell in study.cells for arm in cell.arms)


def test_a_grid_from_the_command_line(tmp_path):
    grid = "--method softsort --only ranking-5 --curvature fisher --damping auto --damping 0.1"
    result = CliRunner().invoke(app, ["study", *grid.split(), "--seeds=2", "--steps=2", f"--out={tmp_path}"])
    assert result.exit_code == 0, result.output
    seeds = [load_runs(path)[0].training["seed"] for path in (tmp_path / "runs").iterdir()]
    assert sorted(seeds)[:7] == [0, 0, 0, 1, 1, 1, 1000]
    assert "fisher, λ = 0.1 (vs plain)" in (tmp_path / "report.md").read_text(encoding="utf-8")

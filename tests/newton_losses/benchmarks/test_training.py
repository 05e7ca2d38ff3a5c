import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from newton_losses.benchmarks.comparison import compare
from newton_losses.benchmarks.storage import atomic_write, load_checkpoint, load_runs
from newton_losses.benchmarks.task import Training
from newton_losses.benchmarks.training import train


class Regression:
    title = "a [bold]$title$"

    def __init__(self, noise=0.1):
        self.noise, self.settings = noise, {"noise": str(noise)}

    def build_model(self):
        return torch.nn.Linear(3, 2)

    def build_loss(self):
        return lambda y, q: torch.cosh(y - q + self.noise * torch.randn_like(y)).mean()

    def sample(self, generator):
        x = torch.randn(7, 3, generator=generator)
        return x, x[:, :2]

    def evaluate(self, predict, split):
        return {"fit": -torch.dist(predict(torch.eye(3)), torch.eye(3, 2)).item()}


def without_times(run):
    return [
        {name: x for name, x in point.items() if "seconds" not in name} for point in run.history
    ], run.test


@pytest.mark.parametrize("curvature", ["none", "hessian"])
def test_an_interrupted_run_resumes_exactly(curvature, tmp_path):
    training = Training(60, 0.05, curvature, decay_at=(0.7,), evaluations=6)
    whole, model = train(Regression(), training)

    def interrupt(step):
        if step == 35:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(Regression(), training, tmp_path, interrupt)
    steps = []
    resumed, resumed_model = train(Regression(), training, tmp_path, steps.append)
    assert steps == list(range(31, 61))
    assert without_times(resumed) == without_times(whole)
    assert torch.equal(resumed_model.weight, model.weight)
    assert whole.test["fit"] == max(point["fit"] for point in whole.history) > -0.3


def test_results_accumulate_and_a_diverged_run_is_reported(tmp_path, capsys):
    training = Training(10, 0.05)
    compare(Regression(), [training, replace(training, curvature="fisher")], tmp_path)
    compare(Regression(), [training], tmp_path)
    compare(Regression(noise=float("nan")), [training], tmp_path)
    assert [run.diverged for run in load_runs(tmp_path / "results.json")] == [False, False, True]
    assert json.loads((tmp_path / "results.json").read_text())["format_version"] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "curves.png", "results.json"]
    printed = capsys.readouterr().out
    assert Regression.title in printed
    assert "diverged" in printed


@pytest.mark.parametrize("content", ["[1]", "not json", '{"format_version": 2}'])
def test_a_foreign_result_file_is_left_alone(content, tmp_path):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(ValueError, match=r"results\.json"):
        compare(Regression(), [Training(10, 0.05)], tmp_path)
    with pytest.raises(ValueError, match=r"results\.json"):
        load_checkpoint(tmp_path / "results.json")
    assert (tmp_path / "results.json").read_text() == content


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")

    def fail():
        with atomic_write(tmp_path / "file") as file:
            file.write(b"new")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_torchrun_matches_one_process(tmp_path):
    command = "newton_losses sort --loss=naive --steps=2 --batch=7 --n=3 --damping=1"
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m --"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    losses = []
    for name, line in (("one", command), ("two", f"{torchrun} {command}")):
        subprocess.run(
            [sys.executable, "-m", *line.split(), "--out", tmp_path / name], check=True, env=environment
        )
        runs = load_runs(tmp_path / name / "results.json")
        losses.append([point["loss"] for run in runs for point in run.history])
    assert len(losses[1]) == 6
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)  # Adam magnifies rounding at every step


def test_an_annealed_rate_falls_to_zero_over_the_second_half():
    training = Training(100, 0.2, anneal=True)
    assert [training.learning_rate_at(step) for step in (0, 50, 75, 100)] == pytest.approx([0.2, 0.2, 0.1, 0])

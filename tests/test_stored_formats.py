"""Whatever an earlier release stored still opens."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from newton_losses import InjectFisher, NewtonLoss
from newton_losses.benchmarks.cli import app
from newton_losses.benchmarks.storage import load_checkpoint, load_runs
from newton_losses.nn import PCADenoising, ZCAWhitening

FORMAT_1, FORMAT_2 = (Path(__file__).with_name("fixtures") / f"format-{version}" for version in (1, 2))
CURVATURES = ["fisher", "hessian", "sample_fisher"]


def first_loss(y, q):
    return (torch.cosh(y - q) * torch.tensor([1.0, 2.0, 3.0])).sum(1)


def second_loss(y, q):
    return ((y - q).square() * torch.tensor([1.0, 20.0, 300.0])).sum(1)


def gradient(criterion, stored):
    y = stored["y"].requires_grad_()
    return torch.autograd.grad(criterion(y, stored["q"]).mean(), y)[0]


@pytest.mark.parametrize("kind", [*CURVATURES, "layer"])
def test_a_wrapper_of_format_1(kind):
    states = torch.load(FORMAT_1 / "wrappers.pt")
    module = InjectFisher() if kind == "layer" else NewtonLoss(first_loss, kind)
    module.load_state_dict(states["unused"]["state_dict"])
    module.load_state_dict(states[kind]["state_dict"])
    found = gradient((lambda y, q: first_loss(module(y), q)) if kind == "layer" else module, states[kind])
    # A running Hessian starts from the plain gradient, and measures the curvature in that step.
    expected = gradient(first_loss, states[kind]) if kind == "hessian" else states[kind]["gradient"]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_wrapper_of_format_2(curvature):
    states, criterion = torch.load(FORMAT_2 / "wrappers.pt"), NewtonLoss(second_loss, curvature).eval()
    for other in states.values():
        criterion.load_state_dict(other["state_dict"])
    criterion.load_state_dict(states[curvature]["state_dict"])
    torch.testing.assert_close(gradient(criterion, states[curvature]), states[curvature]["gradient"])
    assert torch.equal(criterion.get_extra_state(), states[curvature]["state_dict"]["_extra_state"])


@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_later_or_damaged_wrapper_state_is_named(curvature):
    stored = torch.load(FORMAT_2 / "wrappers.pt")[curvature]["state_dict"]["_extra_state"]
    criterion = NewtonLoss(second_loss, curvature)
    with pytest.raises(ValueError, match="format 3"):
        criterion.set_extra_state(stored + 1)
    with pytest.raises(ValueError, match="damaged"):
        criterion.set_extra_state(stored[:-1])


@pytest.mark.parametrize(
    ("name", "layer"), [("zca", ZCAWhitening(4, group_size=2)), ("pca", PCADenoising(4, 2))]
)
def test_a_layer_of_format_1(name, layer):
    stored = torch.load(FORMAT_1 / "layers.pt")[name]
    layer.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(layer.eval()(stored["input"]), stored["output"])


def rank(out, *options):
    result = CliRunner().invoke(app, ["rank", f"--data={FORMAT_1 / 'queries.txt'}", f"--out={out}", *options])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2])
def test_a_ranker(tmp_path, stored):
    rank(tmp_path, f"--model={stored / 'ranker.pt'}")
    found, expected = (np.loadtxt(folder / "queries.txt.scores") for folder in (tmp_path, stored))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_results_and_checkpoints_of_format_1(tmp_path):
    for path in [FORMAT_1 / "results.json", *FORMAT_1.glob("checkpoint-*")]:
        shutil.copy(path, tmp_path)
    whole, fisher = load_runs(tmp_path / "results.json")
    begun = [load_checkpoint(path)["run"] for path in tmp_path.glob("checkpoint-*")]
    rank(tmp_path, "--steps=20", "--batch=4", "--curvature=none", "--curvature=hessian")
    runs = {run.label: run for run in load_runs(tmp_path / "results.json")}
    assert runs["fisher"] == fisher
    assert [run["history"] for run in begun] == [
        runs[run["training"]["curvature"]].history[:6] for run in begun
    ]
    found, expected = ([point["loss"] for point in run.history] for run in (runs["none"], whole))
    assert found == pytest.approx(expected, rel=1e-4)
    assert len(runs["hessian"].history) == 10
    assert not list(tmp_path.glob("checkpoint-*"))
    assert (
        load_checkpoint(tmp_path / "model.pt")["scorer"].keys()
        == load_checkpoint(FORMAT_1 / "ranker.pt")["scorer"].keys()
    )


def test_a_command_of_format_1_makes_its_remaining_runs_as_it_began(tmp_path):
    for path in FORMAT_1.glob("checkpoint-*"):
        shutil.copy(path, tmp_path)
    rank(tmp_path, "--steps=20", "--batch=4")
    (_, found), (_, expected) = (load_runs(folder / "results.json") for folder in (tmp_path, FORMAT_1))
    assert found.key == expected.key
    assert found.history[-1]["loss"] == pytest.approx(expected.history[-1]["loss"], rel=1e-4)


def test_a_new_run_keeps_the_results_and_the_ranker_of_format_1(tmp_path):
    shutil.copy(FORMAT_1 / "results.json", tmp_path)
    shutil.copy(FORMAT_1 / "ranker.pt", tmp_path / "model.pt")
    rank(tmp_path, "--steps=20", "--batch=4", "--curvature=none")
    *earlier, _ = load_runs(tmp_path / "results.json")
    assert earlier == load_runs(FORMAT_1 / "results.json")
    (kept,) = tmp_path.glob("model-*.pt")
    assert kept.read_bytes() == (FORMAT_1 / "ranker.pt").read_bytes()


def test_a_checkpoint_of_format_2(tmp_path):
    (checkpoint,) = FORMAT_2.glob("checkpoint-*")
    shutil.copy(checkpoint, tmp_path)
    rank(tmp_path, "--steps=20", "--batch=4", "--loss=softmax", "--curvature=fisher", "--k=3", "--k=1")
    (resumed,), (whole,) = (load_runs(folder / "results.json") for folder in (tmp_path, FORMAT_2))
    assert resumed.key == whole.key
    assert resumed.history[:6] == load_checkpoint(checkpoint)["run"]["history"]
    found, expected = ([point["loss"] for point in run.history] for run in (resumed, whole))
    assert found == pytest.approx(expected, rel=1e-4)

import pytest
import torch
from typer.testing import CliRunner

from newton_losses.benchmarks.cli import app
from newton_losses.benchmarks.paths.losses import METHODS
from newton_losses.benchmarks.paths.path_task import PathTask
from newton_losses.benchmarks.paths.terrain import synthetic_terrain
from newton_losses.benchmarks.task import Training
from newton_losses.benchmarks.training import train

SIZE = 12


def test_terrain_is_patchy_repeatable_and_must_be_learned():
    train, test = (synthetic_terrain(SIZE).splits[name] for name in ("train", "test"))
    assert train.costs.unique().tolist() == [0.8, 1.2, 5.3, 7.7, 9.2]
    assert (train.costs.diff() == 0).double().mean() > 0.4
    assert torch.equal(synthetic_terrain.__wrapped__(SIZE).splits["test"].paths, test.paths)
    seen, unseen = (set(map(bytes, s.tiles(torch.arange(50)).view(-1, 192).numpy())) for s in (train, test))
    assert not seen & unseen
    task = PathTask(size=SIZE)
    for guess in (lambda tiles: torch.ones(tiles.shape[:3]), lambda tiles: tiles.float().mean((3, 4, 5))):
        assert task.evaluate(guess, "test")["optimal cost %"] < 8


@pytest.mark.parametrize(
    ("options", "curvature"),
    [
        *(({"method": method}, "fisher") for method in METHODS),
        ({"method": "bellman_ford", "loop": "while", "loss": "l1"}, "none"),
        ({"method": "smoothed_algorithm", "loss": "l1"}, "hessian"),
        ({"method": "fenchel_young", "samples": 3}, "hessian"),
        ({"method": "route"}, "hessian"),
    ],
)
def test_every_method_learns(options, curvature):
    batch, steps = (70, 120) if "smoothed" in options["method"] else (16, 60)
    task = PathTask(size=SIZE, batch=batch, **options)
    run, _ = train(task, Training(steps, 0.01, curvature, evaluations=1))
    assert run.test["optimal cost %"] > 12


def test_the_command_labels_its_data_and_draws(tmp_path):
    options = f"--size {SIZE} --method bellman-ford --loss l1 --curvature hessian --steps 1 --batch 4"
    result = CliRunner().invoke(app, ["path", *options.split(), "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "synthetic" in result.stdout
    assert "synthetic terrain" in (tmp_path / "results.json").read_text()
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


def test_options_that_a_method_cannot_use_are_refused():
    with pytest.raises(ValueError, match="blackbox takes no samples"):
        PathTask(method="blackbox", samples=3)
    with pytest.raises(ValueError, match="method must be one of"):
        PathTask(method="dijkstra")
    result = CliRunner().invoke(app, ["path", "--method", "imle", "--curvature", "hessian"])
    assert "no Hessian" in result.output

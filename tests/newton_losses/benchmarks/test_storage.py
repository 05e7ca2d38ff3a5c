import io
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from newton_losses.benchmarks import storage
from newton_losses.benchmarks.cli import app, main
from newton_losses.benchmarks.storage import add_runs, load_checkpoint, load_runs, save_checkpoint
from newton_losses.benchmarks.task import Run


def zeroed(content, at):
    return (content[:at] + bytes(4096) + content[at + 4096 :])[: len(content)]


@pytest.mark.parametrize("damage", [zeroed, lambda content, at: content[:at]])
def test_damage_anywhere_in_a_checkpoint_is_named(tmp_path, damage):
    path = tmp_path / "model.pt"
    save_checkpoint(path, {"weights": torch.randn(5000), "more": torch.randn(30)})
    whole = path.read_bytes()
    for at in range(0, len(whole) - 30, 199):
        path.write_bytes(damage(whole, at))
        with pytest.raises(ValueError, match=r"model\.pt is damaged or cut short"):
            load_checkpoint(path)


def test_a_later_checkpoint_asks_for_an_upgrade(tmp_path):
    torch.save({"format_version": 3}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="format 3; upgrade"):
        load_checkpoint(tmp_path / "model.pt")


def test_writers_at_the_same_time_lose_no_run(tmp_path, monkeypatch):
    def load_slowly(path):
        runs = load_runs(path)
        time.sleep(0.02)
        return runs

    monkeypatch.setattr(storage, "load_runs", load_slowly)
    path = tmp_path / "new" / "results.json"
    with ThreadPoolExecutor(4) as pool:  # each takes a lock of its own, as a process would
        list(pool.map(lambda seed: add_runs(path, [Run({}, {"seed": seed})]), range(8)))
    assert sorted(run.training["seed"] for run in load_runs(path)) == list(range(8))


def test_a_full_disk_is_named_and_the_old_checkpoint_stays(tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "model.pt"
    save_checkpoint(path, {"step": 1})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write .*model\.pt: File too large"):
            save_checkpoint(path, {"weights": torch.zeros(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path]
    assert load_checkpoint(path)["step"] == 1


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        *(f"{command.callback.__name__} --help" for command in app.registered_commands),
        "inverse --steps 1 --curvature fisher --damping 1 --out 出力",
    ],
)
def test_output_in_a_narrow_encoding(line, monkeypatch, tmp_path):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.setattr(sys, "argv", ["newton-losses", *line.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0
    assert (b"Usage" if "--help" in line else b"Results") in output.buffer.getvalue()

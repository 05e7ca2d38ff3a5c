"""Kernels in real deployments. Each case needs a fresh interpreter."""

import os
import subprocess
import sys

import pytest

from newton_losses._core import launcher

KERNEL = """
import numpy as np
from helper import double
from newton_losses._core.launcher import Kernel, count_workers, tasks_of

@Kernel
def fill(worker, workers, inputs, options, outputs):
    for i in tasks_of(worker, workers, len(outputs[0])):
        outputs[0][i] = double(i)

def total():
    out = np.zeros(1000)
    fill(count_workers(len(out), microseconds=1e6), (), (), (out,))
    return int(out.sum())

def misses():
    return fill._serial.stats.cache_misses.total() + fill._threaded.stats.cache_misses.total()
"""
HELPER = """
from elsewhere.constants import OFFSET
from newton_losses._core.launcher import helper

@helper
def double(i):
    return {} * i + OFFSET
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "helper.py").write_text(HELPER.format(2))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/constants.py").write_text("OFFSET = 0")

    def start(code, **variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", **variables}
        command = [sys.executable, "-B", "-c", code]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)

    return start


def output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return text.split()


def test_two_processes_fill_the_cache_and_a_changed_helper_or_constant_renews_it(start, tmp_path):
    code = "import kernel; print(kernel.total(), kernel.misses())"
    assert [output(process)[0] for process in [start(code), start(code)]] == ["999000"] * 2
    assert output(start(code)) == ["999000", "0"]
    (tmp_path / "helper.py").write_text(HELPER.format(4))
    assert output(start(code))[0] == "1998000"
    (tmp_path / "elsewhere/constants.py").write_text("OFFSET = 1")
    assert output(start(code))[0] == "1999000"


def test_a_change_to_the_simd_type_renews_the_cache(tmp_path, monkeypatch):
    assert (launcher._SIMD / "lanes.py").exists()
    monkeypatch.setattr(launcher, "_SIMD", tmp_path)
    digest, elsewhere = launcher._source_digest.__wrapped__, tmp_path / "kernels"
    before = digest(elsewhere)
    (tmp_path / "lanes.py").write_text("WIDTH = 16")
    assert digest(elsewhere) != before


def test_an_install_with_nowhere_to_cache(start, tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in its place stops even root
    blocked = str(tmp_path / "__pycache__")
    code = "import kernel; print(kernel.total())"
    assert output(start(code, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR="")) == ["999000"]


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_threads_and_forked_workers_leave_torch_as_it_was(start, layer):
    code = """
import multiprocessing, torch, kernel
from concurrent.futures import ThreadPoolExecutor
threads = torch.get_num_threads()
totals = [kernel.total()]
print(torch.get_num_threads() == threads, multiprocessing.get_start_method(allow_none=True))
torch.linalg.inv(torch.randn(8, 256, 256) + 30 * torch.eye(256))
totals += ThreadPoolExecutor(4).map(lambda _: kernel.total(), range(200))
totals += torch.utils.data.DataLoader(
    range(4), num_workers=1, collate_fn=lambda _: kernel.total(), multiprocessing_context="fork"
)
print(*set(totals), len(totals))
"""
    assert output(start(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="3")) == [
        "True",
        "None",
        "999000",
        "205",
    ]


def test_a_forked_child_stays_serial_even_if_it_is_the_first_to_load_the_launcher(start):
    code = """
import os, newton_losses
if child := os.fork():
    os.waitpid(child, 0)
from newton_losses._core.launcher import count_workers
print(count_workers(8, microseconds=1e6), flush=True)
"""
    assert output(start(code, NUMBA_NUM_THREADS="2", NUMBA_THREADING_LAYER="default")) == ["1", "2"]

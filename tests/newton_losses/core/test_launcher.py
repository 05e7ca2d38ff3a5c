"""Kernels in real deployments. Each case needs a fresh interpreter."""

import os
import subprocess
import sys

import pytest

from newton_algorithms import _jit

KERNEL = """
import numba
import numpy as np
from helper import double
from newton_algorithms._jit import Kernel

@Kernel
def fill(out):
    for i in numba.prange(len(out)):
        out[i] = double(i)

def total():
    out = np.zeros(1000)
    fill(out, microseconds=1e6)
    return int(out.sum())
"""
HELPER = """
from newton_algorithms._jit import jit

@jit()
def double(i):
    return {} * i
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "helper.py").write_text(HELPER.format(2))

    def start(code, **variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", **variables}
        command = [sys.executable, "-B", "-c", code]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)

    return start


def output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return text.split()


def test_two_processes_fill_the_cache_and_a_changed_helper_renews_it(start, tmp_path):
    code = "import kernel; print(kernel.total(), kernel.double.stats.cache_misses.total())"
    assert [output(process)[0] for process in [start(code), start(code)]] == ["999000"] * 2
    assert output(start(code)) == ["999000", "0"]
    (tmp_path / "helper.py").write_text(HELPER.format(4))
    assert output(start(code))[0] == "1998000"


def test_a_change_to_the_shared_lanes_renews_the_cache(tmp_path, monkeypatch):
    assert (_jit._SHARED / "vector.py").exists()
    monkeypatch.setattr(_jit, "_SHARED", tmp_path)
    digest, elsewhere = _jit._source_digest.__wrapped__, tmp_path / "kernels"
    before = digest(elsewhere)
    (tmp_path / "vector.py").write_text("WIDTH = 16")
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

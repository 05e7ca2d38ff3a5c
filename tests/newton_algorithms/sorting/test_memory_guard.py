import subprocess
import sys

import psutil
import pytest
import torch

from newton_algorithms.sorting._available_memory import available_bytes

CPU = torch.device("cpu")
VERSION_2 = {
    "memory.max": 5000,
    "memory.current": 3000,
    "memory.stat": "anon 9\ninactive_file 400\nactive_file 100",
}
VERSION_1 = {
    "memory.limit_in_bytes": 5000,
    "memory.usage_in_bytes": 3000,
    "memory.stat": "total_inactive_file 500",
}


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/", "", VERSION_2),
        ("0::/job/step", "job", VERSION_2),
        ("5:cpu:/docker/a\n4:memory:/docker/a", "memory", VERSION_1),
    ],
)
def test_a_containers_limit_counts_less_what_it_cannot_give_back(tmp_path, membership, folder, files):
    contents = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    contents |= {"proc/self/cgroup": membership, "sys/fs/cgroup/job/step/memory.max": "max"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(CPU, tmp_path) == 2500


def test_without_limits_as_on_windows_the_free_memory_counts(tmp_path, monkeypatch):
    monkeypatch.delattr(psutil, "RLIMIT_AS", raising=False)
    memory = psutil.virtual_memory()._replace(available=1234)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert available_bytes(CPU, tmp_path) == 1234


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="no limit on the address space")
def test_a_request_beyond_the_address_space_is_refused_before_it_runs():
    code = """
import psutil, torch, newton_algorithms as ours
ours.soft_rank(torch.randn(3))
process = psutil.Process()
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29,) * 2)
ours.soft_rank(torch.randn(2500), "odd_even")
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "GiB are available on cpu; use method='laplace'" in error

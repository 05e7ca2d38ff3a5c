"""How much more memory this process can get."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# psutil does not read control groups. For their versions 2 and 1: the controller's folder, the files of the
# limit and the use, and the prefix in memory.stat of the file cache, which is given back on demand.
_CONTROL_GROUPS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _room_in_containers(root: Path) -> Iterator[int]:
    """Under the limit of each control group that holds this process."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROL_GROUPS:
            continue
        (limit, use, prefix), group = _CONTROL_GROUPS[controller], Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):  # a container sees its own group at the root
            folder = root / "sys/fs/cgroup" / controller / ancestor
            try:
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            yield room + sum(int(counters.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _room_in_address_space() -> float:
    if not hasattr(psutil, "RLIMIT_AS"):  # Windows has no such limit, and macOS does not enforce it
        return math.inf
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0]
    return math.inf if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms


def available_bytes(device: torch.device, root: Path = Path("/")) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory - torch.cuda.memory_allocated(device)
    return max(
        0, min(psutil.virtual_memory().available, _room_in_address_space(), *_room_in_containers(root))
    )

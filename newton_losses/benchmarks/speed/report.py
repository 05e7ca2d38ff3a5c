"""Runs the speed cases and prints their table."""

import importlib
import platform
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from rich.table import Table

from ..comparison import console, progress_bars
from ..storage import save_json
from .memory import peak_bytes
from .timing import Case, measure


def _cases(area: str, wide: bool, device: torch.device) -> Iterator[Case]:
    """Built on the device, but run outside its context, which would slow every operation."""
    cases = importlib.import_module(f".{area}", __package__).cases(wide)
    while True:
        with device:
            case = next(cases, None)
        if case is None:
            return
        yield case


def _figures(case: Case, device: torch.device, memory: bool) -> list[float]:
    """Ours and the peer's, in megabytes or milliseconds."""
    if memory:
        return [peak_bytes(operation) / 1e6 for operation in (case.ours, case.peer)]
    wait = partial(torch.get_device_module(device).synchronize, *[device] * (device.index is not None))
    return [1000 * seconds for seconds in measure(case, wait)]


def report(
    areas: list[str], device: torch.device, *, wide: bool, memory: bool, match: str, out: Path | None
) -> None:
    unit, name = ("MB", "memory") if memory else ("ms", "speed")
    machine = f"{platform.machine()}, torch {torch.__version__}, threads: {torch.get_num_threads()}"
    if device.type != "cpu":
        machine += f", {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"
    table = Table("operation", "peer", title=machine, caption="ratio: the peer's figure over ours")
    for heading in (f"ours {unit}", f"peer {unit}", "ratio"):
        table.add_column(heading, justify="right", no_wrap=True)
    rows = []
    bars = progress_bars()
    bars.live.auto_refresh = False  # its thread would disturb the timings
    with bars:
        for area in areas:
            bar = bars.add_task(area, total=None)
            torch.manual_seed(0)
            for case in _cases(area, wide, device):
                if match not in case.name:
                    continue
                ours, peer = _figures(case, device, memory)
                table.add_row(case.name, case.peer_name, f"{ours:.4g}", f"{peer:.4g}", f"{peer / ours:.3g}")
                names = {"area": area, "operation": case.name, "peer": case.peer_name}
                rows.append(names | {f"ours_{unit}": ours, f"peer_{unit}": peer})
                bars.update(bar, advance=1, refresh=True)
            bars.remove_task(bar)
    if not rows:
        raise ValueError(f"no operation's name contains {match!r}")
    console.print(table)
    if out is not None:
        save_json(out / f"{name}.json", {"machine": machine, "cases": rows})

"""Runs the speed cases and prints their table."""

import importlib
import platform
from pathlib import Path

import torch
from rich.table import Table

from ..comparison import console, progress_bars
from ..storage import save_json
from .memory import peak_bytes
from .timing import Case, measure


def _figures(case: Case, memory: bool) -> list[float]:
    """Ours and the peer's, in megabytes or milliseconds."""
    if memory:
        return [peak_bytes(operation) / 1e6 for operation in (case.ours, case.peer)]
    return [1000 * seconds for seconds in measure(case)]


def report(areas: list[str], *, wide: bool, memory: bool, match: str, out: Path | None) -> None:
    unit, name = ("MB", "memory") if memory else ("ms", "speed")
    machine = f"{platform.machine()}, torch {torch.__version__}, threads: {torch.get_num_threads()}"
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
            for case in importlib.import_module(f".{area}", __package__).cases(wide):
                if match not in case.name:
                    continue
                ours, peer = _figures(case, memory)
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

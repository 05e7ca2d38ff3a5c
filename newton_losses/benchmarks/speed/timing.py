"""Times an operation and its peer in alternation, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Operation = Callable[[], object]

_ROUNDS = 9
_MIN_ROUNDS = 3


@dataclass(frozen=True)
class Case:
    """One row of the table. `target` is the least ratio of the peer's time to ours that we aim for."""

    name: str
    ours: Operation
    peer_name: str
    peer: Operation
    target: float = 2.0


def _seconds_per_call(operation: Operation, seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while True:
        operation()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / calls


def measure(case: Case, seconds: float = 0.6) -> tuple[float, float]:
    """Median seconds per call of ours and of the peer, after a warm-up call, in about `seconds` overall."""
    case.ours()
    case.peer()
    deadline = time.perf_counter() + 2 * seconds
    burst = seconds / (2 * _ROUNDS)
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        rounds.append((_seconds_per_call(case.ours, burst), _seconds_per_call(case.peer, burst)))
    ours, peer = zip(*rounds, strict=True)
    return statistics.median(ours), statistics.median(peer)

"""Times an operation and its peer in alternation, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Operation = Callable[[], object]

RUN = 200
_ROUNDS = 9
_MIN_ROUNDS = 3


@dataclass(frozen=True)
class Case:
    """One row of the table. A call of `ours` takes this many `steps`, and a call of `peer` takes one."""

    name: str
    ours: Operation
    peer_name: str
    peer: Operation
    steps: int = 1


def from_the_start(make_step: Callable[[], Operation]) -> Operation:
    """A fresh wrapper's first `RUN` steps. A running Hessian's steps differ, and the first cost most."""

    def run() -> None:
        step = make_step()
        for _ in range(RUN):
            step()

    return run


def _seconds_per_call(operation: Operation, seconds: float, wait: Operation) -> float:
    wait()
    calls, start = 0, time.perf_counter()
    while True:
        operation()
        wait()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / calls


def measure(case: Case, wait: Operation, seconds: float = 0.6) -> tuple[float, float]:
    """Median seconds per step of ours and of the peer, after a warm-up call, in about `seconds` overall.

    A call ends when `wait` returns, which is once the device has finished its work.
    """
    case.ours()
    case.peer()
    deadline = time.perf_counter() + 2 * seconds
    burst = seconds / (2 * _ROUNDS)
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        rounds.append((_seconds_per_call(case.ours, burst, wait), _seconds_per_call(case.peer, burst, wait)))
    ours, peer = zip(*rounds, strict=True)
    return statistics.median(ours) / case.steps, statistics.median(peer)

"""Compiles Numba kernels so that they are cached, follow torch's threads, and survive forks."""

import functools
import multiprocessing
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

from . import IMPORTING_PROCESS

# Below this estimate of a call's serial time, waking the other threads costs more than it saves.
_THREADING_MICROSECONDS = 30.0
_SIMD = Path(__file__).with_name("simd")  # any kernel may inline these
_launch_lock = threading.Lock()

# For functions that only compiled code calls. They are cached as part of their callers.
_internal = functools.partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
helper, inline = _internal(), _internal(forceinline=True)
# A helper that neither makes nor returns an array. It counts no references, which short lists would notice.
borrowing = _internal(_nrt=False)


@functools.cache
def _source_digest(folder: Path) -> int:
    paths = [Path(__file__), *sorted(folder.glob("*.py")), *sorted(_SIMD.glob("*.py"))]
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def _constants(namespace: dict[str, Any], seen: set[str]) -> list[float]:
    """The numbers that a module and its helpers' modules have defined or imported, which Numba freezes."""
    seen.add(namespace["__name__"])
    numbers = [value for value in namespace.values() if isinstance(value, int | float)]
    for value in namespace.values():
        if numba.extending.is_jitted(value) and value.__module__ not in seen:
            numbers += _constants(value.py_func.__globals__, seen)
    return numbers


def jit(function: Any, *, parallel: bool = False) -> Any:
    """`numba.njit` without the GIL, with IEEE division, and cached on disk."""
    # Numba's cache watches only the function's own file. The name makes it watch what is inlined too.
    constants = repr(_constants(function.__globals__, {__name__})).encode()
    digest = zlib.crc32(constants, _source_digest(Path(function.__code__.co_filename).parent))
    function.__qualname__ += f"_{digest:08x}"
    compile_lazily = functools.partial(numba.njit, nogil=True, error_model="numpy", parallel=parallel)
    try:
        return compile_lazily(cache=True)(function)
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return compile_lazily()(function)


def _run_workers(workers: int, inputs: tuple, options: tuple, outputs: tuple) -> None:
    for worker in numba.prange(workers):
        body(np.intp(worker), workers, inputs, options, outputs)  # type: ignore[name-defined]  # noqa: F821


class Kernel:
    """Decorates `body(worker, workers, inputs, options, outputs)`, which does one worker's part of a job.

    The last three are tuples of arrays and scalars. Numba's threads cannot take nested tuples.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._serial = jit(body)
        # A closure would do, but Numba's cache cannot recognise one in another process.
        code = _run_workers.__code__.replace(co_filename=body.__code__.co_filename)  # cached beside `body`
        loop = FunctionType(code, {"__name__": __name__, "numba": numba, "np": np, "body": self._serial})
        loop.__qualname__ = f"{body.__qualname__}_threaded"
        self._threaded = jit(loop, parallel=True)

    def __call__(self, workers: int, inputs: tuple, options: tuple, outputs: tuple) -> None:
        if workers == 1:
            self._serial(0, 1, inputs, options, outputs)
            return
        if numba.get_num_threads() != (threads := _thread_limit()):
            numba.set_num_threads(threads)
        self._threaded(workers, inputs, options, outputs)


def count_workers(tasks: int, microseconds: float) -> int:
    """How many workers should divide `tasks`, which take roughly `microseconds` on one thread."""
    if microseconds <= _THREADING_MICROSECONDS or (workers := min(_thread_limit(), tasks)) < 2:
        return 1
    # OpenMP kills a forked child that uses its parent's threads.
    return workers if os.getpid() == IMPORTING_PROCESS and _launch_threads() else 1


@inline
def tasks_of(worker: int, workers: int, tasks: int) -> range:
    return range(worker * tasks // workers, (worker + 1) * tasks // workers)


def as_array(x: torch.Tensor) -> np.ndarray:
    """On the host and contiguous, since each layout would compile a kernel of its own."""
    return np.ascontiguousarray(x.numpy(force=True))


def _thread_limit() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


@functools.cache
def _launch_threads() -> bool:
    """Start Numba's threads, undo the side effects, and say whether they may be used."""
    with _launch_lock:
        start_method = multiprocessing.get_start_method(allow_none=True)
        # Launching resets the caller's OpenMP thread count, which is torch's too. Setting that back would
        # break MKL's batched LU, so a thread that does nothing else makes the call.
        launcher = threading.Thread(target=numba.get_num_threads)
        launcher.start()
        launcher.join()
        multiprocessing.set_start_method(start_method, force=True)
    return numba.threading_layer() != "workqueue"  # it aborts on concurrent callers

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
import torch

# Below this estimate of a call's serial time, waking the other threads costs more than it saves.
_THREADING_MICROSECONDS = 30.0
_SHARED = Path(__file__).with_name("_lanes")  # any kernel may inline these

_launch_lock = threading.Lock()
_threads_usable: bool | None = None  # None until Numba's threads have been launched


@functools.cache
def _source_digest(folder: Path) -> str:
    paths = [path for source in (folder, _SHARED) for path in sorted(source.glob("*.py"))]
    return f"_{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` without the GIL, with IEEE division, and cached on disk."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        settings = {"nogil": True, "error_model": "numpy", **options}
        # Numba's cache watches only the function's own file. The name makes it watch the helpers' files too.
        function.__qualname__ += _source_digest(Path(function.__code__.co_filename).parent)
        try:
            return numba.njit(cache=True, **settings)(function)
        except RuntimeError:  # neither the install nor the user's cache folder is writable
            return numba.njit(**settings)(function)

    return compile_lazily


class Kernel:
    """Decorates a function whose outer loop is a `numba.prange`, and runs it threaded where that is safe.

    Keep that loop a thin call of a `jit` function from the same folder: the heavy part then compiles once
    for both forms, and the cache notices when it changes.
    """

    def __init__(self, body: Any) -> None:
        twin = FunctionType(body.__code__, body.__globals__, body.__name__)
        twin.__qualname__ = f"{body.__qualname__}_threaded"  # the cache tells functions apart by this name
        self._serial = jit()(body)
        self._threaded = jit(parallel=True)(twin)

    def __call__(self, *args: Any, microseconds: float) -> None:
        """Run on `args`. `microseconds` is a rough estimate of the time on one thread."""
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if threads > 1 and microseconds > _THREADING_MICROSECONDS and _launch_threads():
            if numba.get_num_threads() != threads:
                numba.set_num_threads(threads)
            self._threaded(*args)
        else:
            self._serial(*args)


def _launch_threads() -> bool:
    """Start Numba's threads once, undo the side effects, and say whether they may be used."""
    global _threads_usable
    if _threads_usable is None:
        with _launch_lock:
            start_method = multiprocessing.get_start_method(allow_none=True)
            # Launching resets the caller's OpenMP thread count, which is torch's too. Setting that back would
            # break MKL's batched LU, so a thread that does nothing else makes the call.
            launcher = threading.Thread(target=numba.get_num_threads)
            launcher.start()
            launcher.join()
            multiprocessing.set_start_method(start_method, force=True)
            _threads_usable = numba.threading_layer() != "workqueue"  # it aborts on concurrent callers
    return _threads_usable


def _stay_serial() -> None:
    """OpenMP kills a forked child that uses its parent's threads."""
    global _threads_usable
    _threads_usable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_serial)

"""How many threads a CPU kernel may use, and the way into torch's own thread pool.

Kernels run on torch's threads, through `torch_parallel_for` of its stable C interface. A second pool
would compete with torch's workers, which keep spinning for a while after every torch op.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch

from trajops._runtime.torch_internals import EXTENSION_FILE

_MICROSECONDS_PER_THREAD = 15
INTERRUPTIBLE_FROM = 200_000  # Microseconds.
_Function = TypeVar("_Function", bound=Callable[..., Any])

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in Linux's /proc/self/stat.


class Threads(NamedTuple):
    size: int
    launcher: int  # The address of `torch_parallel_for`.
    cancelled: int = 0  # The address of a flag that makes `parallel_for` skip its tasks, or 0.


ALONE = Threads(size=1, launcher=0)


def threads_for(microseconds: float) -> Threads:
    """The threads for work that one thread would do in roughly that time."""
    if microseconds < 2 * _MICROSECONDS_PER_THREAD or (count := torch.get_num_threads()) == 1:
        return ALONE
    launcher = _launcher_address()
    return Threads(int(min(count, microseconds / _MICROSECONDS_PER_THREAD)), launcher) if launcher else ALONE


def run_interruptibly(kernel: Callable[[Threads], Any], threads: Threads) -> Any:
    """`kernel(threads)`, on another thread, so that this one can hear Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return kernel(threads)
    from concurrent.futures import ThreadPoolExecutor

    cancelled = ctypes.c_int64(0)
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(
                lambda: kernel(threads._replace(cancelled=ctypes.addressof(cancelled)))
            ).result()
        finally:
            cancelled.value = 1


@cache
def _launcher_address() -> int:
    for library in (EXTENSION_FILE, Path(torch.__file__).parent / "lib" / "torch_cpu.dll"):
        try:
            return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


def _forked_before_import() -> bool:
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(
        int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    )


_forked = _forked_before_import()
# Held while a kernel is imported or compiled. A fork waits for it, or the child would inherit the locks of
# Python's importer and of Numba without the thread that releases them.
BUILDING = threading.RLock()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
    os.register_at_fork(
        before=BUILDING.acquire, after_in_parent=BUILDING.release, after_in_child=BUILDING.release
    )


def would_hang() -> bool:
    """A forked child inherits the pool's bookkeeping without its threads, and would wait for them forever."""
    return _forked and torch.get_num_threads() > 1


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def fork_safe(function: _Function) -> _Function:
    """For a check that runs torch's own ops on a whole rollout, outside any op of ours."""

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if not would_hang():
            return function(*arguments, **options)
        with one_thread():
            return function(*arguments, **options)

    return cast(_Function, guarded)

"""Process set-up: a command's garbage collector, its memory allocator, and its worker processes."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import platform
import signal
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def prepare_process() -> None:
    """Tunes the garbage collector for a command. Call it before torch is imported."""
    # torch's modules are a million objects, which Python would search again and again for garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # the numbers of mallopt's options
_WHILE_WORKING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**30}
_DEFAULTS = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 2**26}


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Keeps freed memory in the process.

    glibc returns large blocks to the system, so each step would fault them all in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _WHILE_WORKING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _DEFAULTS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


@contextmanager
def main_hidden(start_method: str | None = None) -> Iterator[None]:
    """Keeps spawned processes from running the user's script, which so needs no main guard."""
    if (start_method or multiprocessing.get_start_method()) == "fork":
        yield
        return
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def prepare_worker(_: int) -> None:
    _outlive_stop_signals()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Ends this worker when its parent ends.

    torch's own watch is not enough: a worker never exits while a result waits in its pipe."""
    parent, first_parent = multiprocessing.parent_process(), os.getppid()
    assert parent
    # Any other fork of the parent keeps it looking alive, and a fork server hides its end.
    while parent.is_alive() and os.getppid() == first_parent:
        parent.join(1)
    os._exit(0)


def _outlive_stop_signals() -> None:
    """Delays a stop signal to a worker, so that training has time to finish a step and save."""
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    timer = threading.Timer(30, os._exit, [0])
    timer.daemon = True

    def leave_later(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        timer.start()

    signal.signal(signal.SIGTERM, leave_later)

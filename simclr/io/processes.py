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
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # the numbers of mallopt's options


def prepare_process() -> None:
    """Tunes the garbage collector for a command. Call it before torch is imported."""
    # torch's modules are a million objects, which Python would search again and again for garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Keeps freed memory in the process until the block ends.

    glibc returns large freed blocks to the system, so each step would page them all in again. That
    takes about a third of a step's time on a CPU, so calls from Python need this too.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def node_processes() -> int:
    """How many of the job's processes run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // node_processes())


@contextmanager
def main_hidden() -> Iterator[None]:
    """Keeps spawned processes from importing the user's script, so that it needs no main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def end_with_parent() -> None:
    """Makes this process exit when its parent does."""
    parent, first_parent = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        # Any other fork of the parent keeps it looking alive, and a fork server hides its end.
        while parent and parent.is_alive() and os.getppid() == first_parent:
            parent.join(1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def prepare_worker(_: int) -> None:
    """Lets a decoding worker outlive a stop signal, so that training can finish a step and save."""
    end_with_parent()  # torch's own watch never exits while a result waits in the worker's pipe
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    timer = threading.Timer(30, os._exit, [0])
    timer.daemon = True

    def exit_later(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        timer.start()

    signal.signal(signal.SIGTERM, exit_later)

"""How worker processes start and end."""

import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


@contextmanager
def main_hidden(start_method: str | None = None) -> Iterator[None]:
    """A process spawned meanwhile does not run the user's script, which so needs no main guard."""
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
    """torch's own watch is not enough: a worker never exits while a result waits in its pipe."""
    parent, first_parent = multiprocessing.parent_process(), os.getppid()
    assert parent
    # Any other fork of the parent keeps it looking alive, and a fork server hides its end.
    while parent.is_alive() and os.getppid() == first_parent:
        parent.join(1)
    os._exit(0)


def _outlive_stop_signals() -> None:
    """A signal to the whole job must leave the training process time to finish a step and save."""
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    timer = threading.Timer(30, os._exit, [0])
    timer.daemon = True

    def leave_later(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        timer.start()

    signal.signal(signal.SIGTERM, leave_later)

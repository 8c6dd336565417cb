"""Keeps torch's waiting threads from spinning on cores that another job needs.

GNU OpenMP, which torch uses on Linux, lets idle threads spin for milliseconds after each operation.
When another job shares the cores, that starves the threads that still have work. Letting them
always sleep is no remedy, since waking up costs some virtual machines half their speed.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_THREADS = Path("/proc/self/task")
_SECONDS_BETWEEN = 0.5
_CROWDED_FROM, _FREE_BELOW = 0.2, 0.1  # fractions of the time spent waiting for a core


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Lets threads sleep for as long as the cores are crowded. This changes no result."""
    is_ours = not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if not (is_ours and _THREADS.exists() and hasattr(_openmp(), "GOMP_parallel")):
        yield
        return
    with _in_a_thread(_watch):
        yield


def _watch(stop: threading.Event) -> None:
    waits = _waits(stop)
    while any(share >= _CROWDED_FROM for share in waits):
        with _in_a_thread(_hold_spare_threads):
            next((share for share in waits if share < _FREE_BELOW), None)


def _waits(stop: threading.Event) -> Iterator[float]:
    """For each interval, the largest share of it that one of our threads waited for a core."""
    before = _seconds_waited()
    while not stop.wait(_SECONDS_BETWEEN):
        now = _seconds_waited()
        yield max((now[x] - before[x] for x in now.keys() & before), default=0) / _SECONDS_BETWEEN
        before = now


def _seconds_waited() -> dict[str, float]:
    found = {}
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # it has ended
            found[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return found


def _hold_spare_threads(stop: threading.Event) -> None:
    """OpenMP's spin count is fixed at its start, but it hardly spins with more threads than cores.

    So this starts spare threads, which sleep, and end with the thread that started them.
    """
    _openmp().GOMP_parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
    stop.wait()


def _openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # which finds the very library that torch has loaded


@contextmanager
def _in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=work, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()

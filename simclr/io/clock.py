"""The clock of time budgets, which stands still during downloads and compilation."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()  # a download in one thread must not lengthen another's budget


def now() -> float:
    """`time.monotonic()`, less the time that this thread has spent inside `waiting()`."""
    return time.monotonic() - getattr(_thread, "seconds_waited", 0.0)


@contextmanager
def waiting() -> Iterator[None]:
    """Keeps the time that a block takes out of every budget. Blocks may be nested."""
    began = now()
    try:
        yield
    finally:
        _thread.seconds_waited = time.monotonic() - began

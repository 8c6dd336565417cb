"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to stop after the current step."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")
_ECHO_SECONDS = 2  # a launcher passes on the Ctrl-C that the terminal has already delivered


@contextmanager
def handling_stop_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """Calls `on_signal` for each stop signal, but lets a second Ctrl-C interrupt at once."""
    times: list[float] = []

    def handle(number: int, _: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt
        on_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _NAMES if is_main and hasattr(signal, name)]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def listening_for_a_stop() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the number of the signal that has come, or 0."""
    numbers, launcher = [0], os.getppid()

    def stop_signal() -> int:
        # SIGUSR1 kills torchrun, which leaves its workers running and tells them nothing.
        is_orphan = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != launcher
        return max(numbers) or (signal.SIGTERM if is_orphan else 0)

    with handling_stop_signals(numbers.append):
        yield stop_signal

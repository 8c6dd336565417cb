"""A run's progress, its evaluation schedule and its throughput."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simclr.engine.schedule import Schedule
from simclr.io.migrations import stored_clock


@dataclass
class Clock:
    """The step, the seconds and the progress of a run."""

    schedule: Schedule
    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0

    def tick(self, seconds: float) -> float:
        """Begins the next step, and gives its share of the peak learning rate."""
        self.step, self.seconds = self.step + 1, seconds
        self.progress = self.schedule.progress(self.step, seconds)
        return self.schedule.factor(self.step, self.progress)

    @property
    def spent(self) -> float:
        """The share of the run's length. In a replay, this is ahead of `progress`."""
        return self.schedule.spent(self.step, self.seconds)

    def state(self) -> list[float | None]:
        schedule = self.schedule
        return [self.step, self.seconds, self.progress, schedule.peak_at, schedule.last_fresh_step]

    def restore(self, state: Sequence[Any]) -> None:
        self.step, self.seconds, self.progress, *marks = stored_clock(state)
        self.schedule.peak_at, self.schedule.last_fresh_step = marks


@dataclass(frozen=True)
class EvalSchedule:
    """When to evaluate: `every` so many steps, or else so many `times` a run, and at its end."""

    every: int | None
    fewest_steps_between: float = 0  # keeps those times cheap
    times: float = 10

    def is_due(self, clock: Clock, last_step: float, last_progress: float) -> bool:
        if self.every:
            return clock.step % self.every == 0 or clock.progress == 1
        now, last = (int(self.times * each + 1e-9) for each in (clock.progress, last_progress))
        is_cheap = clock.step - last_step >= self.fewest_steps_between
        return (now > last and is_cheap) or clock.progress == 1


class Speedometer:
    """Measures the throughput since it was last read."""

    def __init__(self) -> None:
        self._opened, self.images, self.waited = time.monotonic(), 0, 0.0

    def read(self) -> dict[str, float]:
        seconds = max(time.monotonic() - self._opened, 1e-9)
        speed = {
            "images_per_second": self.images / seconds,
            "data_wait_share": self.waited / seconds,
        }
        self._opened, self.images, self.waited = time.monotonic(), 0, 0.0
        return speed

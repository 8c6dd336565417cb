"""A run's length and progress, which drive its learning rate and its evaluations."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch.optim import Optimizer

from simclr.config.fields import if_auto, parse_percentage
from simclr.config.schema import AUTO_WARMUP, TrainingSettings
from simclr.io.console import pluralize
from simclr.io.migrations import stored_clock
from simclr.optim import WarmupCosine

_LONGEST_WARMUP = 0.5  # a warm-up that would outlast the run is cut to this fraction of it


def total_steps(settings: TrainingSettings, steps_per_epoch: int) -> int | None:
    """The length of a run in steps, or None if it has a time limit instead."""
    if isinstance(settings.epochs, int):
        return settings.epochs * steps_per_epoch
    return settings.max_steps


@dataclass
class Schedule:
    """The length of a run, in `steps` or in `seconds`, and the length of its warm-up."""

    steps: int | None
    seconds: float | None
    warmup_steps: float = math.inf  # the warm-up ends at whichever of these two comes first
    warmup_fraction: float = math.inf

    @classmethod
    def of(cls, settings: TrainingSettings, steps_per_epoch: int) -> Self:
        steps = total_steps(settings, steps_per_epoch)
        seconds = None if settings.max_minutes is None else 60 * settings.max_minutes
        length: float | str = if_auto(settings.warmup_epochs, AUTO_WARMUP)
        if isinstance(length, str):
            return cls(steps, seconds, warmup_fraction=parse_percentage(length))
        warmup = max(1, round(length * steps_per_epoch))
        if steps is None:
            return cls(steps, seconds, warmup, _LONGEST_WARMUP)
        if warmup >= steps:
            warmup = max(1, int(steps * _LONGEST_WARMUP))
        return cls(steps, seconds, warmup)

    def __str__(self) -> str:
        limits = []
        if self.warmup_steps < math.inf:
            limits.append(pluralize(int(self.warmup_steps), "step"))
        if self.warmup_fraction < math.inf:
            limits.append(f"{100 * self.warmup_fraction:g}% of the run")
        return f"linear warm-up over {', at most '.join(limits)}, then cosine decay to 0"

    def progress(self, step: int, seconds: float) -> float:
        """The fraction of the steps, or of the time, that is used up."""
        return min(1.0, step / self.steps if self.steps else seconds / (self.seconds or math.inf))


class Clock:
    """Counts a run's steps and seconds, and sets the learning rate for each step."""

    def __init__(self, schedule: Schedule, optimizer: Optimizer) -> None:
        self.schedule, self.step, self.seconds, self.progress = schedule, 0, 0.0, 0.0
        self._scheduler = WarmupCosine(
            optimizer,
            schedule.warmup_steps,
            schedule.steps or math.inf,
            warmup_fraction=schedule.warmup_fraction,
        )
        self._scheduler.peak_at = None  # only `tick` knows the true progress of the first step
        for group in optimizer.param_groups:
            del group["initial_lr"]  # a later run with a caller's optimizer would start from it

    def tick(self, seconds: float) -> None:
        """Begins the next step, `seconds` after the start of the run."""
        self.step, self.seconds = self.step + 1, seconds
        self.progress = self.schedule.progress(self.step, seconds)
        self._scheduler.seek(self.step, self.progress)

    def state(self) -> list[float | None]:
        return [self.step, self.seconds, self.progress, self._scheduler.peak_at]

    def restore(self, state: Sequence[Any]) -> None:
        self.step, self.seconds, self.progress, self._scheduler.peak_at = stored_clock(state)


class Speedometer:
    """Measures the throughput since it was last read."""

    def __init__(self) -> None:
        self._since, self.images, self.seconds_waited = time.monotonic(), 0, 0.0

    def read(self) -> dict[str, float]:
        seconds = max(time.monotonic() - self._since, 1e-9)
        speed = {
            "images_per_second": self.images / seconds,
            "data_wait_share": self.seconds_waited / seconds,
        }
        self._since, self.images, self.seconds_waited = time.monotonic(), 0, 0.0
        return speed

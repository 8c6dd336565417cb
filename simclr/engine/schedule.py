"""A linear warm-up, then a cosine that ends on the last step."""

import math
from dataclasses import dataclass

from simclr.config.fields import if_auto, share_of
from simclr.config.schema import AUTO_WARMUP, TrainingSettings

_LONGEST_WARMUP = 0.5  # the share of the run that an overlong warm-up is cut to


@dataclass
class Schedule:
    """The learning rate's schedule, for a run of `steps` or of `seconds`.

    A run lasts `steps` or `seconds`. The rise ends at whichever of its limits comes first.
    """

    steps: int | None
    seconds: float | None
    warmup_steps: float = math.inf
    warmup_share: float = math.inf
    peak_at: float | None = None  # under a time budget this is not known in advance
    # A run that replays its first steps has done so much of its progress, in so much of its time,
    # when those end.
    fresh_share: float = 1.0
    fresh_time_share: float = 1.0
    last_fresh_step: int | None = None

    @classmethod
    def of(cls, settings: TrainingSettings, steps_per_epoch: int) -> "Schedule":
        steps = total_steps(settings, steps_per_epoch)
        seconds = None if settings.max_minutes is None else 60 * settings.max_minutes
        length: float | str = if_auto(settings.warmup_epochs, AUTO_WARMUP)
        if isinstance(length, str):
            return cls(steps, seconds, warmup_share=share_of(length))
        warmup = max(1, round(length * steps_per_epoch))
        if steps is None:
            return cls(steps, seconds, warmup, _LONGEST_WARMUP)
        return cls(
            steps, seconds, warmup if warmup < steps else max(1, steps * _LONGEST_WARMUP // 1)
        )

    def __str__(self) -> str:
        limits = []
        if self.warmup_steps < math.inf:
            limits.append(f"{self.warmup_steps:,.0f} step{'s' * (self.warmup_steps > 1)}")
        if self.warmup_share < math.inf:
            limits.append(f"{100 * self.warmup_share:g}% of the run")
        return f"linear warm-up over {', at most '.join(limits)}, then cosine decay to 0"

    def spent(self, step: int, seconds: float) -> float:
        return min(1.0, step / self.steps if self.steps else seconds / (self.seconds or math.inf))

    def progress(self, step: int, seconds: float) -> float:
        """How far the run is at `step`, counted from 1, which starts at `seconds`."""
        spent = self.spent(step, seconds)
        if self.steps:
            return spent
        if spent <= self.fresh_time_share:
            return self.fresh_share * spent / self.fresh_time_share
        return 1 - (1 - self.fresh_share) * (1 - spent) / (1 - self.fresh_time_share)

    def factor(self, step: int, progress: float) -> float:
        """The share of the peak rate for this step. Call it for each step in turn."""
        if self.last_fresh_step is None and progress >= self.fresh_share:
            self.last_fresh_step = step
        if self.peak_at is not None:
            return (1 + math.cos(math.pi * (progress - self.peak_at) / (1 - self.peak_at))) / 2
        rise = max(step / self.warmup_steps, progress / self.warmup_share)
        if rise >= 1:
            self.peak_at = progress
        return min(1.0, rise)


def total_steps(settings: TrainingSettings, steps_per_epoch: int) -> int | None:
    if isinstance(settings.epochs, int):
        return settings.epochs * steps_per_epoch
    return settings.max_steps

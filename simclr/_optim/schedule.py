"""A linear warm-up, then a cosine that ends on the last step."""

import math
from dataclasses import dataclass

from simclr._config.schema import TrainingSettings
from simclr._console import notice

AUTO_WARMUP = 0.05
_LONGEST_WARMUP = 0.5  # the share of the run that an overlong warm-up is cut to


@dataclass
class Schedule:
    """A run lasts `steps` or `seconds`. The rise ends at whichever of its limits comes first."""

    steps: int | None
    seconds: float | None
    warmup_steps: float = math.inf
    warmup_share: float = math.inf
    peak_at: float | None = None  # under a time budget this is not known in advance

    @classmethod
    def of(cls, settings: TrainingSettings, steps_per_epoch: int) -> "Schedule":
        steps = total_steps(settings, steps_per_epoch)
        seconds = None if settings.max_minutes is None else 60 * settings.max_minutes
        if settings.warmup_epochs == "auto":
            return cls(steps, seconds, warmup_share=AUTO_WARMUP)
        warmup = max(1, round(settings.warmup_epochs * steps_per_epoch))
        if steps is None:
            return cls(steps, seconds, warmup, _LONGEST_WARMUP)
        if warmup >= steps > 1:
            notice(f"a warm-up of {warmup:,} steps would fill the run, so it takes the first half")
        return cls(
            steps, seconds, warmup if warmup < steps else max(1, steps * _LONGEST_WARMUP // 1)
        )

    def progress(self, step: int, seconds: float) -> float:
        """How far the run is at `step`, counted from 1, which starts at `seconds`."""
        return min(1.0, step / self.steps if self.steps else seconds / (self.seconds or math.inf))

    def factor(self, step: int, progress: float) -> float:
        """The share of the peak rate for this step. Call it for each step in turn."""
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

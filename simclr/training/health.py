"""Warns when the logged values show that a pretraining run is going wrong."""

from collections import deque
from collections.abc import Mapping
from math import nan
from statistics import fmean

from simclr.io.console import warn

_FIRST_CHECKED_STEP = 30  # before this, a healthy run can show any of these signs
_EARLY_STEPS, _EARLY_FRACTION = 400, 0.5  # views that are solved this early are too easy
_SOLVED_TOP1 = 99.0
_COLLAPSED_SIMILARITY, _COLLAPSED_RANK = 0.99, 2.0
_MIN_GAIN = 0.05  # below chance, as a fraction of the most that the loss could fall
_MAX_DATA_WAIT = 0.4  # as a fraction of the time

_WHAT_TO_TRY = (
    "Look at the views (--dry-run), and weaken them (dataset.s, augment.crop_scale) if you cannot "
    "match them yourself. Otherwise train for longer, or try a learning_rate ten times higher "
    "or lower."
)
_ADVICE = {
    "collapse": "the features have collapsed: all images get nearly the same ones. Lower "
    "learning_rate or weight_decay, lengthen warmup_epochs, and check that the images differ.",
    "stuck": f"the loss is stuck at chance, so nothing is being learnt. {_WHAT_TO_TRY}",
    "easy": "the views are so easy to match that little will be learnt. Strengthen them: raise "
    "dataset.s, lower augment.crop_scale, or raise batch_size.",
    "starved": "the device is starved: it spends much of its time waiting for data. Keep "
    "dataset.cache on and on a fast disk (XDG_CACHE_HOME), or raise dataset.num_workers.",
}


class HealthCheck:
    """Warns once of each common problem. A value that a method does not log shows no problem."""

    def __init__(self, temperature: float) -> None:
        self._temperature, self._found = temperature, set[str]()
        self._recent: deque[Mapping[str, float]] = deque(maxlen=3)

    def check(self, values: Mapping[str, float], step: int, progress: float) -> None:
        """Checks the values that one step logged."""
        if step < _FIRST_CHECKED_STEP:
            return
        has_low_rank = values.get("effective_rank", nan) < _COLLAPSED_RANK
        signs = {"collapse": has_low_rank}
        if "train_loss" in values:
            self._recent.append(values)
            if len(self._recent) == self._recent.maxlen or progress == 1:
                signs = self._signs(step, progress, has_low_rank)
        for name, is_shown in signs.items():
            if is_shown and name not in self._found:
                self._found.add(name)
                warn(f"at step {step:,}, {_ADVICE[name]}")

    def check_end(self, last: Mapping[str, float], majority_top1: float) -> None:
        """Warns if the run ends no better than chance, by its loss or else by its kNN accuracy."""
        losses = {
            "loss": ("train_loss", "chance_loss"),
            "validation loss": ("validation_loss", "validation_chance_loss"),
        }
        name = "validation loss" if "validation_loss" in last else "loss"
        loss, chance = (last.get(key, nan) for key in losses[name])
        if self._is_at_chance(loss, chance):
            warn(
                f"the run ended no better than chance: its {name} is {loss:.3f}, and chance is "
                f"{chance:.3f}. {_WHAT_TO_TRY}"
            )
        elif last.get("knn_top1", nan) <= majority_top1:
            warn(
                f"the run ended no better than chance on your labels: its validation kNN accuracy "
                f"is {last['knn_top1']:.1f}%, and always answering the commonest class gives "
                f"{majority_top1:.1f}%. Check that the views (--dry-run) keep what tells the "
                "classes apart, or train for longer."
            )

    def _signs(self, step: int, progress: float, has_low_rank: bool) -> dict[str, bool]:
        def recent(name: str) -> float:
            return fmean(values.get(name, nan) for values in self._recent)

        is_early = step <= _EARLY_STEPS and (
            progress <= _EARLY_FRACTION or step <= _EARLY_STEPS / 4
        )
        is_at_chance = self._is_at_chance(recent("train_loss"), recent("chance_loss"))
        is_guided = "contrastive_loss" in self._recent[-1]  # it learns from further terms too
        return {
            "collapse": has_low_rank or recent("negative_similarity") > _COLLAPSED_SIMILARITY,
            "stuck": is_at_chance and progress > 0.1,
            "easy": recent("contrastive_top1") > _SOLVED_TOP1 and is_early and not is_guided,
            "starved": min(values["data_wait_share"] for values in self._recent) > _MAX_DATA_WAIT,
        }

    def _is_at_chance(self, loss: float, chance: float) -> bool:
        # Similarities are bounded, so a high temperature leaves the loss little room to fall.
        return chance - loss < _MIN_GAIN * min(chance, 1 / self._temperature)

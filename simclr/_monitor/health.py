"""Plain warnings for the usual ways in which a run goes wrong."""

from collections import deque
from collections.abc import Mapping
from statistics import mean

from simclr._console import warn

_SETTLING_STEPS = 30  # before this, a healthy run can look like any of these
_EARLY_STEPS, _EARLY_SHARE = 400, 0.5
_ALIKE, _LOWEST_RANK = 0.99, 2.0
_LEAST_GAIN = 0.05  # of the most that the loss could fall
_SOLVED_TOP1 = 99.0
_LONGEST_WAIT = 0.4

_ADVICE = {
    "collapse": "the features have collapsed: all images get nearly the same ones. Lower "
    "learning_rate or weight_decay, lengthen warmup_epochs, and check that the images differ.",
    "stuck": "the loss is stuck at chance, so nothing is being learnt. Look at the views "
    "(--dry-run), and weaken them (dataset.s, augment.crop_scale) if you cannot match them "
    "yourself. Otherwise try learning_rate ten times higher or lower.",
    "easy": "the views are so easy to match that little will be learnt. Strengthen them: raise "
    "dataset.s, lower augment.crop_scale, or raise batch_size.",
    "starved": "the device is starved: it spends much of its time waiting for data. Keep "
    "dataset.cache on and on a fast disk (XDG_CACHE_HOME), or raise dataset.num_workers.",
}


class Health:
    """Takes each step's logged values in turn, and finds each problem once."""

    def __init__(self, temperature: float) -> None:
        self._found: list[str] = []
        self._temperature = temperature
        self._recent: deque[Mapping[str, float]] = deque(maxlen=3)

    def check(self, values: Mapping[str, float], step: int, progress: float) -> None:
        if step < _SETTLING_STEPS:
            return
        signs = {"collapse": values.get("effective_rank", _LOWEST_RANK) < _LOWEST_RANK}
        if "train_loss" in values:
            self._recent.append(values)
            if len(self._recent) == self._recent.maxlen or progress == 1:
                signs = self._signs(step, progress, signs["collapse"])
        for name, is_shown in signs.items():
            if is_shown and name not in self._found:
                self._found.append(name)
                warn(f"at step {step:,}, {_ADVICE[name]}")

    def _signs(self, step: int, progress: float, has_low_rank: bool) -> dict[str, bool]:
        def recent(name: str) -> float:
            return mean(values[name] for values in self._recent)

        is_early = step <= _EARLY_STEPS and (progress <= _EARLY_SHARE or step <= _EARLY_STEPS / 4)
        is_stuck = False
        if "chance_loss" in self._recent[-1]:  # that of a caller's own loss is not known
            chance = recent("chance_loss")
            # Similarities are bounded, so a high temperature leaves the loss little room to fall.
            room = min(chance, 1 / self._temperature)
            is_stuck = chance - recent("train_loss") < _LEAST_GAIN * room and progress > 0.1
        return {
            "collapse": has_low_rank or recent("negative_similarity") > _ALIKE,
            "stuck": is_stuck,
            "easy": recent("contrastive_top1") > _SOLVED_TOP1 and is_early,
            "starved": min(values["data_wait_share"] for values in self._recent) > _LONGEST_WAIT,
        }

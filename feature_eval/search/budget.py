"""Budget: divides a fit's time. It plans from measured speeds, and again before each stage."""

from collections.abc import Sequence

from feature_eval.core.novelty import ENOUGH_NOVELTY_ROWS
from feature_eval.search.job import FitJob
from feature_eval.search.trial import FitEncoder, cost_of
from simclr.io.console import notice

# The largest fraction of the free time that each stage gets. What one leaves goes to later ones.
_OF_FREE_TIME = {"resized": 0.8, "whole": 0.8, "siglip": 0.35, "larger": 0.06, "adapted": 0.5}
_OF_FREE_TIME |= {"teacher": 0.25, "own": 0.45, "spread": 0.06, "semi": 1.0}
_OF_FREE_TIME |= {"tuned": 1.0, "last spread": 0.8}
# The largest fraction of the whole time that each of these takes.
_OF_ALL_TIME = {"labels": 0.55, "resized labels": 0.4, "baseline's labels": 0.12}
_OF_ALL_TIME |= {"test": 1 / 3, "baseline": 0.08, "novelty": 0.04, "margin": 0.02}
_SAVING_SECONDS, _REPORT_IMAGES = 6.0, 45


class Budget:
    """Knows what is left of `max_minutes`, and what the last stage will need."""

    def __init__(self, job: FitJob, tested: int) -> None:
        self._journal, self._tested = job.journal, tested
        self._total, self._has_announced = 60 * job.settings.max_minutes, False
        self._kept: Sequence[FitEncoder] = []
        self._baseline: FitEncoder | None = None

    def at_most(self, purpose: str) -> float:
        """The seconds for one of the purposes in `_OF_ALL_TIME`."""
        return _OF_ALL_TIME[purpose] * self._total

    def expect(self, kept: Sequence[FitEncoder], baseline: FitEncoder | None) -> None:
        """Sets the encoders that would be tested if the search ended now."""
        self._kept, self._baseline = kept, None if baseline in kept else baseline
        if not (self.can_test(cost_of(kept)) or self._has_announced):
            self._has_announced = True
            notice(
                f"scoring all {self._tested:,} test images takes about "
                f"{self._tested * cost_of(kept) / 60:.1f} minutes, which is over a third of "
                "max_minutes, so this fit may run past its budget"
            )

    def can_test(self, cost: float) -> bool:
        """Whether the budget covers the test split, at this many seconds an image."""
        return self._tested * cost <= self.at_most("test")

    def allot(self, stage: str) -> float:
        """The seconds for a stage that begins now."""
        cost, baseline = cost_of(self._kept), self._baseline.cost if self._baseline else 0
        needs = {"test": cost, "baseline": baseline}
        reserved = sum(min(self._tested * each, self.at_most(key)) for key, each in needs.items())
        reserved += min(ENOUGH_NOVELTY_ROWS * cost, self.at_most("novelty"))
        reserved += _SAVING_SECONDS + _REPORT_IMAGES * cost + self.at_most("margin")
        return _OF_FREE_TIME[stage] * max(0.0, self._total - self._journal.spent - reserved)

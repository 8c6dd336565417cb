"""FitJob: the inputs and the time budget that all stages of a fit share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from feature_eval.core.inputs import Inputs
from feature_eval.core.orientation import resolve_views
from feature_eval.core.settings import FitSettings
from feature_eval.search.journal import Journal
from feature_eval.search.rounds import EarlierFit
from simclr.engine import World
from simclr.io.console import Notes, warn


@dataclass(frozen=True)
class FitJob:
    """A fit's images, given encoders, settings, folder and clock."""

    inputs: Inputs
    settings: FitSettings
    world: World
    out: Path
    journal: Journal
    earlier: EarlierFit | None = None  # the fit of the previous round of labelling
    notes: Notes = field(default_factory=Notes)  # the warnings that become the result's caveats

    def warn(self, text: str) -> None:
        warn(text)
        self.notes.warn(text)

    def warn_if_sampled(self, used: int, available: int, split: str) -> None:
        if used < available:
            self.warn(
                f"the time allows {used:,} of the {available:,} labelled {split} images. Raise "
                "max_minutes to use more."
            )

    @property
    def budget(self) -> float:
        """The time for the whole fit, in seconds."""
        return 60 * self.settings.max_minutes

    @property
    def seconds_left(self) -> float:
        return self.budget - self.journal.spent

    @property
    def reuses_only(self) -> bool:
        """Whether this is a next round that trains nothing, so that most features are cached."""
        return self.earlier is not None and self.settings.candidates == "auto"

    def count(self, name: str, embed: Callable[[], int], added: int = 0) -> int:
        """Calls `embed`, and records under `name` how many images it had time for.

        A next round uses the number that the earlier fit recorded, plus `added`.
        """
        before = self.earlier.journal.get(name) if self.earlier and self.reuses_only else None
        return self.journal.get_or_record(name, embed if before is None else lambda: before + added)

    @cached_property
    def image_side(self) -> int:
        """The shorter side of a typical image."""
        sizes = self.inputs.images.store.facts["size"][self.inputs.images.splits.train]
        return int(np.median(sizes.min(axis=1)))

    @cached_property
    def views(self) -> str:
        """The setting `views`, with `auto` resolved."""
        choose = partial(resolve_views, self.inputs.images, self.settings.views)
        return self.journal.get_or_record("views", choose)


def encoder_key(ckpt: str) -> str:
    """Identifies a given encoder from any working directory: its absolute path, or its hub name."""
    return str(Path(ckpt).resolve()) if Path(ckpt).exists() else ckpt

"""FitJob: what every stage of a fit works with."""

from dataclasses import dataclass
from pathlib import Path

from feature_eval._fit.journal import Journal
from feature_eval._inputs import Inputs
from feature_eval._settings import FitSettings
from simclr._engine.distributed import World


@dataclass(frozen=True)
class FitJob:
    """A fit's images, given encoders, settings, folder and clock."""

    inputs: Inputs
    settings: FitSettings
    world: World
    out: Path
    journal: Journal

    @property
    def budget(self) -> float:
        """All the seconds that the fit may take."""
        return 60 * self.settings.max_minutes

    @property
    def seconds_left(self) -> float:
        return self.budget - self.journal.spent


def absolute(ckpt: str) -> str:
    """A path as it holds from any folder. A hub's name stays as it is."""
    return str(Path(ckpt).resolve()) if Path(ckpt).exists() else ckpt

"""The settings of the tile command."""

from typing import Literal, Self

from pydantic import model_validator

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import (
    Auto,
    NonNegative,
    Positive,
    Probability,
    Section,
    SettingError,
    Side,
)


class TileSettings(Section):
    dataset: DatasetSettings = DatasetSettings()
    tile_size: Side = 224
    """The side of a tile, in pixels."""
    magnification: Auto | Positive = "auto"
    """What slides are cut at. `auto` is 20, unless `microns` is given."""
    microns: Positive | None = None
    """Cuts slides at this many microns a pixel, in place of a magnification."""
    scale_by: Literal["microns", "objective"] = "microns"
    """What a magnification goes by where a slide states both. 20x is 0.5 microns a pixel."""
    overlap: NonNegative = 0
    """The pixels that neighbouring tiles share or, below 1, the share of their side."""
    scan_microns: Positive | None = None
    """The microns a pixel at which slides were scanned, for those that do not state it."""
    min_cover: Auto | Probability = "auto"
    """The share of a tile that must be tissue or data. `auto` is 0.1 and 0.5. 0 keeps all."""
    kind: Literal["auto", "slide", "scene"] = "auto"
    """What the files are. `auto` goes by their type, and by the tags of a TIFF."""

    @property
    def step(self) -> int:
        """The distance from one tile to the next, in a tile's pixels."""
        shared = self.overlap * self.tile_size if self.overlap < 1 else self.overlap
        return self.tile_size - round(shared)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.microns and self.magnification != "auto":
            raise SettingError("microns", "magnification also sets the scale. Keep one")
        if self.step < 1:
            raise SettingError("overlap", "it must be less than a whole tile")
        if self.overlap > 1 and self.overlap % 1:
            raise SettingError("overlap", "give whole pixels, or a share below 1")
        return self

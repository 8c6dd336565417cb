"""The settings of the tile command."""

from collections.abc import Sequence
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
from simclr.config.layers import Layer, flatten, load_settings, named_keys
from simclr.io.errors import UserError

# The dataset settings that change the tiles, and those that only say how to read the source.
_PIXEL_KEYS = ("nodata", "use_metadata")
_SOURCE_KEYS = (
    *("source", "root", "labels", "layout", "groups"),
    *("encoding", "infer", "suffixes", "num_workers"),
)


class TileSettings(Section):
    dataset: DatasetSettings = DatasetSettings()
    tile_size: Side = 224
    """The width and height of each tile, in pixels."""
    magnification: Auto | Positive = "auto"
    """The magnification at which slides are cut, such as 20 for 20x. `auto` is 20, unless
    `microns` is set. Scenes are always cut at their own resolution."""
    microns: Positive | None = None
    """The resolution at which slides are cut, in microns per pixel. Set either this or
    `magnification`."""
    scale_by: Literal["microns", "objective"] = "microns"
    """How to interpret `magnification`. `microns` takes 20x to mean 0.5 microns per pixel, so
    that all scanners give the same scale. `objective` trusts the slide's own magnification."""
    overlap: NonNegative = 0
    """How much neighbouring tiles overlap: a number of pixels or, below 1, a fraction of
    `tile_size`."""
    scan_microns: Positive | None = None
    """The scanner's resolution in microns per pixel, for slides whose files do not record it."""
    min_cover: Auto | Probability = "auto"
    """A tile is kept if at least this fraction of it is tissue (slides) or valid data (scenes).
    `auto` is 0.1 for slides, 0.5 for scenes, and 1 for scenes with a mask. 0 keeps every tile."""
    kind: Literal["auto", "slide", "scene"] = "auto"
    """Whether the files are microscope slides or scenes such as satellite images. `auto` decides
    from each file's extension and TIFF tags."""

    @property
    def step(self) -> int:
        """The stride from one tile to the next, in tile pixels."""
        shared = self.overlap * self.tile_size if self.overlap < 1 else self.overlap
        return self.tile_size - round(shared)

    def summary(self) -> str:
        """The non-default settings that change the tiles, as `key=value` words."""
        defaults = flatten(TileSettings())
        return " ".join(
            f"{key}={value}"
            for key, value in flatten(self).items()
            if value != defaults[key] and ("." not in key or key.partition(".")[2] in _PIXEL_KEYS)
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.microns and self.magnification != "auto":
            raise SettingError("microns", "magnification also sets the scale. Keep one")
        if self.step < 1:
            raise SettingError("overlap", "it must be less than a whole tile")
        if self.overlap > 1 and self.overlap % 1:
            raise SettingError("overlap", "give whole pixels, or a fraction below 1")
        return self


def load_tile_settings(layers: Sequence[Layer]) -> TileSettings:
    """Loads the settings, and rejects dataset settings that would have no effect."""
    settings = load_settings(TileSettings, layers)
    for key in sorted(named_keys(layers)):
        section, _, name = key.rpartition(".")
        if section and name not in _PIXEL_KEYS + _SOURCE_KEYS and not name.endswith("_column"):
            raise UserError(f"{key} has no part in cutting. Give it to the commands that follow.")
    return settings

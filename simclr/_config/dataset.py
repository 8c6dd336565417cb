"""The `dataset` section of the settings: where the images are, and how they are read."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from simclr._config.fields import (
    Auto,
    Byte,
    Fraction,
    Interval,
    Listed,
    Natural,
    NoData,
    NoneIsAWord,
    NonNegative,
    Positive,
    Positives,
    Probability,
    Reals,
    Section,
    Seed,
    SettingError,
    Share,
    Side,
    Text,
)


class DatasetSettings(Section):
    source: Text | None = None
    """The images; the same as `--data`. `null` is the bundled Fashion-MNIST sample."""
    root: Text | None = None
    """The folder that a list's paths start from, or that a named data set is kept in."""
    labels: Annotated[Literal["auto", "none"], NoneIsAWord] = "auto"
    """`none` where folders are slides or dates, not classes."""
    classes: Text | None = None
    """A text file with one class name a line, which fixes their order."""
    path_column: Text | None = None
    """The column of paths or images, by name or by number from 1, if it has no usual name."""
    label_column: Text | None = None
    """Likewise, the column of classes."""
    target_column: Text | None = None
    """Likewise, the column of numbers to regress."""
    split_column: Text | None = None
    """Likewise, the column of split names."""
    group_column: Text | None = None
    """Likewise, the column of patients or slides that must not straddle splits."""
    valid_size: Share = 0.05
    """The share of training images held out if there is no validation split. 0 turns it off."""
    test_size: Share = 0.2
    """The share of labelled images held out if there is no test split."""
    split_seed: Seed = 0
    """Seeds the splits that are made. It is apart from `seed`, so that runs stay comparable."""
    input_shape: Auto | Annotated[tuple[Side, Side, Side], Listed] = "auto"
    """Height, width and bands that the encoder takes."""
    stored_size: Auto | Annotated[tuple[Side, Side], Listed] = "auto"
    """Height and width that images are decoded to, before views are cropped from them."""
    center_crop: Auto | Fraction = "auto"
    """The share of the short side that evaluation keeps. `auto` is 1, or a hub model's own."""
    mean: Auto | Reals = "auto"
    """Subtracted from each band, in [0, 1] units. `auto` measures the training images."""
    std: Auto | Positives = "auto"
    """Each band is then divided by this."""
    uint16_range: Auto | Interval = "auto"
    """The 16-bit values that become 0 and 1. `auto` measures the data set."""
    float_range: Auto | Interval = "auto"
    """Likewise, for float, signed and 32-bit images."""
    nodata: Auto | NoData = "auto"
    """The value of pixels that hold no data. `auto` is each file's own tag, or the encoder's."""
    background: Auto | Annotated[tuple[Byte, Byte, Byte], Listed] = "auto"
    """The RGB colour behind transparent pixels. `auto` is white, or the encoder's own."""
    band_axis: Literal["auto", "first", "last"] = "auto"
    """Where arrays keep their bands. `auto` takes the shorter of the two axes."""
    s: NonNegative = 0.5
    """The strength of the colour jitter."""
    max_unreadable: Probability = 0.05
    """Stop if more than this share of the images cannot be read."""
    cache: Auto | bool = "auto"
    """Keep decoded images on disk. `auto` does if they fit, and otherwise streams."""
    cache_gb: Positive = 20.0
    """The size that the cache keeps under, by dropping what was used longest ago."""
    num_workers: Auto | Natural = "auto"
    """Processes that decode images. 0 decodes in the training process."""

    @property
    def may_cache(self) -> bool:
        return self.cache is not False

    @model_validator(mode="after")
    def _ranges_have_width(self) -> Self:
        for key in ("uint16_range", "float_range"):
            bounds = getattr(self, key)
            if bounds != "auto" and bounds[0] == bounds[1]:
                raise SettingError(key, "its two ends are equal; make the second larger")
        return self

"""The `dataset` section of the settings: where the images are, and how they are read."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from simclr.config.fields import (
    Auto,
    Byte,
    Fraction,
    Interval,
    Listed,
    NoData,
    NoneAsText,
    Number,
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

_FLOAT32_MAX = 3.41e38
_MAX_BANDS = 1024
_MAX_INPUT_VALUES = 2**28
_Band = Annotated[int, Field(ge=1, le=_MAX_BANDS), Number]


class DatasetSettings(Section):
    source: Text | None = None
    """The images to read; the same as `--data`. `null` is the bundled Fashion-MNIST sample."""
    more_sources: Annotated[list[Text], Listed] = []
    """More labelled sources, which are merged with the first, as in `fit --data A B`."""
    unlabeled: Text | None = None
    """A second source, whose images are used without labels and only for training."""
    root: Text | None = None
    """The folder that a list's paths start from, or where a torchvision data set is stored."""
    labels: Annotated[Literal["auto", "folders", "none"], NoneAsText] = "auto"
    """`none` ignores all labels. `folders` uses the class folders and ignores metadata files."""
    layout: Literal["auto", "splits", "classes", "groups"] = "auto"
    """Whether the top folders are splits, classes or groups, as in `patient/class/x.png`. `auto`
    infers this, and stops with an error if the layout is ambiguous."""
    infer: bool = True
    """Whether to use file and folder names to infer splits and groups, to skip segmentation masks
    and duplicated folders, and to join files that each hold one band of an image."""
    suffixes: Auto | Annotated[list[Text], Field(min_length=1), Listed] = "auto"
    """The file types to read from folders and archives, such as `.png`. `auto` reads all,
    and recognises a file without a known suffix by its content."""
    encoding: Text | None = None
    """The text encoding, such as `cp1251`, of CSV files, other image lists and the names inside zip
    files, if they are not Unicode."""
    classes: Text | None = None
    """A text file or workbook with a class name per line, which sets the order of the classes."""
    path_column: Text | None = None
    """The column of paths or images, by name or by number from 1. Set it if the column is not found
    automatically."""
    label_column: Text | None = None
    """The column of class labels, by name or by number from 1."""
    label_separator: Annotated[
        Literal["auto", "space", "comma", "semicolon", "none"], NoneAsText
    ] = "auto"
    """The separator between several labels in a cell, in addition to `|`. `none` reads each cell as
    one label."""
    target_column: Text | None = None
    """The column of regression targets, by name or by number from 1."""
    split_column: Text | None = None
    """The column of split names, by name or by number from 1."""
    group_column: Text | None = None
    """The column of groups, such as patients or slides, that must each stay in one split."""
    groups: Annotated[Literal["auto", "folder", "none"], NoneAsText] = "auto"
    """`folder` makes each image's folder its group. `auto` infers groups; `none` uses none."""
    valid_size: Share = 0.05
    """The fraction of training images that is held out for validation, if the data has no
    validation split. 0 holds out none."""
    test_size: Share = 0.2
    """The fraction of labelled images held out if there is no test split."""
    split_seed: Seed = 0
    """The seed for making splits. It is separate from `seed`, so that runs stay comparable."""
    input_shape: Auto | Annotated[tuple[Side, Side, Side], Listed] = "auto"
    """The height, width and number of channels of the encoder's input."""
    stored_size: Auto | Annotated[tuple[Side, Side], Listed] = "auto"
    """Height and width that images are decoded to, before views are cropped from them."""
    center_crop: Auto | Fraction = "auto"
    """The size of the central crop for evaluation, as a fraction of the image's short side. With
    `auto`, a new run sees whole images, and a public encoder keeps its published crop except on
    long images; see docs/training.md."""
    mean: Auto | Reals = "auto"
    """The mean that is subtracted from each channel, for pixel values in [0, 1]. `auto` computes it
    from the training images."""
    std: Auto | Positives = "auto"
    """The standard deviation that each channel is divided by, after the mean is subtracted. `auto`
    computes it from the training images."""
    uint16_range: Auto | Interval = "auto"
    """The two 16-bit values that are scaled to 0 (black) and 1 (white). `auto` chooses them from
    the data set."""
    float_range: Auto | Interval = "auto"
    """The two values that are scaled to 0 (black) and 1 (white) in float, signed and 32-bit
    images."""
    nodata: Annotated[Literal["auto", "none"] | NoData, NoneAsText] = "auto"
    """A pixel value that marks missing data, in addition to each file's no-data tag. With `none`, a
    border of zeros counts as data."""
    use_metadata: Auto | bool = "auto"
    """Whether to apply a file's colour profile, its scale and offset, and its stated bit depth.
    `auto` uses the choice that is saved with the encoder."""
    check_scale: Auto | bool = "auto"
    """Refuse tiles whose microns per pixel differ from each other's or from the model's."""
    background: Auto | Annotated[tuple[Byte, Byte, Byte], Listed] = "auto"
    """The RGB colour behind transparent pixels. `auto` is white, or the encoder's own."""
    bands: Auto | Annotated[list[_Band], Field(min_length=1), Listed] = "auto"
    """The channels to keep, counted from 1. An RGB encoder takes the first three as red, green and
    blue."""
    band_axis: Literal["auto", "first", "last"] = "auto"
    """Whether arrays have channels first or last. `auto` takes the shorter of the two axes."""
    s: Annotated[float, Field(ge=0, le=10), Number] = 0.5
    """The strength of the colour jitter."""
    max_unreadable: Probability = 0.05
    """Stop if more than this fraction of the images cannot be read."""
    cache: Auto | bool = "auto"
    """Whether to cache decoded images on disk. `auto` caches them if they fit, and otherwise
    decodes them again in every epoch."""
    cache_gb: Annotated[float, Field(gt=0, le=1e6), Number] = 20.0
    """The size limit of the cache in GB. The least recently used entries are evicted."""
    num_workers: Auto | Annotated[int, Field(ge=0, le=512), Number] = "auto"
    """The number of threads that decode images. 0 decodes in the calling thread."""

    @property
    def may_cache(self) -> bool:
        return self.cache is not False

    @property
    def is_unlabeled_source(self) -> bool:
        """Whether these settings are being used to read `unlabeled` itself."""
        return self.unlabeled is not None and self.unlabeled == self.source

    @model_validator(mode="after")
    def _check_texts(self) -> Self:
        for key in ("source", "unlabeled", "root", "classes"):
            if "\0" in (getattr(self, key) or ""):
                raise SettingError(key, "a path cannot hold a null character")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            advice = "name a text encoding, such as cp1251, latin-1 or shift_jis"
            raise SettingError("encoding", advice) from None
        return self

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        for key in ("uint16_range", "float_range"):
            if (bounds := getattr(self, key)) == "auto":
                continue
            if bounds[1] - bounds[0] < 1e-37:
                raise SettingError(key, "its two ends are equal; make the second larger")
            if max(map(abs, bounds)) > _FLOAT32_MAX:
                raise SettingError(key, "its ends must fit a 32-bit float")
            if key == "uint16_range" and (bounds[0] >= 65535 or bounds[1] <= 0):
                raise SettingError(key, "16-bit values lie between 0 and 65535")
        if self.mean != "auto" and max(map(abs, self.mean)) > 1e6:
            raise SettingError("mean", "it is in units of [0, 1]")
        if self.std != "auto" and not 1e-12 <= min(self.std) <= max(self.std) <= 1e6:
            raise SettingError("std", "it must be positive, in units of [0, 1]")
        if self.center_crop != "auto" and self.center_crop < 0.01:
            raise SettingError("center_crop", "keep at least 0.01 of the side")
        if self.input_shape != "auto" and self.input_shape[2] > _MAX_BANDS:
            raise SettingError("input_shape", f"the limit is {_MAX_BANDS:,} bands, which come last")
        if self.input_shape != "auto" and math.prod(self.input_shape) > _MAX_INPUT_VALUES:
            raise SettingError("input_shape", "one input would take over 1 GB")
        if self.bands != "auto" and len(self.bands) > _MAX_BANDS:
            raise SettingError("bands", f"the limit is {_MAX_BANDS:,} bands")
        if self.bands != "auto" and self.input_shape != "auto":
            named, taken = len(self.bands), self.input_shape[2]
            if named != taken and {named, taken} != {1, 3}:
                raise SettingError(
                    "bands",
                    f"it names {named} bands, and dataset.input_shape ends in {taken}. End that "
                    f"with {named}, or name all {taken}, with red, green and blue first",
                )
        return self

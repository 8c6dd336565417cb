"""How images become an encoder's input. This travels with the weights."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.images.raw_image import BandAxis

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WHITE = (255, 255, 255)
_THUMBNAIL_SIDE = 24
# An image's depth is an index into this.
DEPTHS = (np.uint8, np.uint16, np.float32)
RANGES = {1: "uint16_range", 2: "float_range"}  # by depth, the fields of Preprocessing
SEEN = {1: "uint16_seen", 2: "float_seen"}
NoData = float | Literal["auto", "nan", "none"]  # NaN is a word, as in the settings
Library = Literal["timm", "transformers"]
CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]


@dataclass(frozen=True)
class Preprocessing:
    """The size, value ranges and normalisation of an encoder's input."""

    input_shape: tuple[int, int, int]  # height, width, bands
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stored_size: tuple[int, int] | None = None  # None decodes straight to the central crop
    center_crop: float = 1.0
    uint16_range: tuple[float, float] = (0.0, 65535.0)
    float_range: tuple[float, float] = (0.0, 1.0)
    background: tuple[int, int, int] = WHITE
    # Stored files may lack what follows, so each default must keep its meaning.
    band_axis: BandAxis = "auto"
    nodata: NoData = "auto"  # a file's own tag counts as well
    # Without a stored size, resize to input_shape / center_crop and then crop, as this one does.
    resize_like: Library | None = None
    crop_mode: CropMode = "center"  # that size is the short side's, both sides', or the long side's
    interpolation: Interpolation = "bilinear"
    bands: tuple[int, ...] | None = None  # of a file, from 1. None is all of them
    # What follows is in no fingerprint.
    use_metadata: bool = field(default=True, compare=False)
    # The usual 1st and 99th percentile of the images that it was fitted on, with white at 1.
    # None if it has met none of that depth, and empty if a setting vouches for the range.
    uint16_seen: tuple[float, ...] | None = field(default=None, compare=False)
    float_seen: tuple[float, ...] | None = field(default=None, compare=False)
    # Of the slides' tiles that it was fitted on.
    microns: float | None = field(default=None, compare=False)
    tile_size: int | None = field(default=None, compare=False)
    check_scale: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        mean, std = (", ".join(f"{x:.3g}" for x in values) for values in (self.mean, self.std))
        crop = f", from the central {self.center_crop:.1%}" if self.center_crop < 1 else ""
        resize = f", {self.interpolation} ({self.crop_mode})"
        resize = resize if self.resize_like and not self.stored_size else ""
        nodata = "" if self.nodata in ("auto", "none") else f"; no data is {float(self.nodata):g}"
        scale = f"; tiles of {self.microns:g} microns a pixel" if self.microns else ""
        shape = " x ".join(map(str, self.input_shape))
        shape += f" (bands {', '.join(map(str, self.bands))})" if self.bands else ""
        return f"{shape}{crop}{resize}; mean {mean}; std {std}{nodata}{scale}"

    def reading_as(self, other: "Preprocessing") -> "Preprocessing":
        """A copy that turns a file's values into [0, 1], and checks them, as the other does."""
        keys = (
            *(*RANGES.values(), *SEEN.values(), "background", "band_axis", "nodata", "bands"),
            *("use_metadata", "microns", "tile_size", "check_scale"),
        )
        return replace(self, **{key: getattr(other, key) for key in keys})

    def is_open(self, depth: int) -> bool:
        """Whether neither images nor a setting have settled the range of this depth."""
        key = RANGES[depth]
        is_default = getattr(self, key) == getattr(Preprocessing, key)
        return is_default and getattr(self, SEEN[depth]) is None

    @property
    def ranges(self) -> np.ndarray:
        """The values that become 0 and 1, [3, 2], for each depth."""
        return np.array([(0, 255), self.uint16_range, self.float_range], np.float32)

    def bounds(self, facts: np.ndarray) -> np.ndarray:
        """The values that become 0 and 1, [N, 2], for each image.

        A file's significant bits replace the default range of 16-bit images.
        """
        bounds = self.ranges[facts["depth"]]
        if self.uint16_range == Preprocessing.uint16_range:
            bounds[:, 1] = np.where(facts["white"], facts["white"], bounds[:, 1])
        return bounds

    def normalise_(self, views: Tensor) -> Tensor:
        mean, std = _per_band(self.mean, self.std, views.device)
        return views.sub_(mean).div_(std)

    def denormalise(self, views: Tensor) -> Tensor:
        mean, std = _per_band(self.mean, self.std, views.device)
        return views * std + mean


@lru_cache(maxsize=16)
def _per_band(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([mean, std], dtype=torch.float32, device=device)[:, :, None, None]


class Pixels(NamedTuple):
    """A batch of decoded images, still in their compact type."""

    values: Tensor  # [B, H, W, C]
    bounds: Tensor  # [B, 2] the values that become 0 and 1
    sizes: np.ndarray  # [B, 2] true height and width, which crops are drawn from

    def rows(self, start: int, stop: int) -> "Pixels":
        return Pixels(self.values[start:stop], self.bounds[start:stop], self.sizes[start:stop])


class LibraryResize(NamedTuple):
    """How a model library resizes and crops."""

    library: Library
    crop_mode: CropMode
    interpolation: Interpolation
    padding: tuple[tuple[float, ...], ...]  # for each depth, the value of each band


@dataclass(frozen=True)
class DecodeSpec:
    """All that decides which pixels an image is decoded to."""

    shape: tuple[int, int, int]  # height, width, bands
    background: tuple[int, int, int]
    band_axis: BandAxis
    center_crop: float | None = None  # None keeps the whole image, whatever its aspect
    nodata: NoData = "auto"
    blank: tuple[float, ...] = (0.0, 0.0, 0.0)  # for each depth, what fills a band with no data
    resize: LibraryResize | None = None
    presence: bool = False  # give 1 where there is data and 0 where it is filled, not the pixels
    digest_pixels: bool = True  # a fifth of the time that a JPEG takes
    bands: tuple[int, ...] | None = None
    use_metadata: bool = True
    least_side: int = 0  # that a JPEG keeps as it is opened, whatever the shape
    facts_only: bool = False  # decode a thumbnail, and keep just the corner that `shape` holds

    @property
    def has_signatures(self) -> bool:
        """Whether it shows enough of each image for the search for near-copies."""
        return not self.center_crop and min(self.shape[:2]) >= _THUMBNAIL_SIDE

    def thumbnail(self) -> "DecodeSpec":
        """The smallest spec that has signatures."""
        shape = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, self.shape[2])
        return replace(self, shape=shape, center_crop=None, resize=None, facts_only=False)

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> "DecodeSpec":
        stored, shape = preprocessing.stored_size, preprocessing.input_shape
        bounds = preprocessing.ranges
        return cls(
            (*stored, shape[2]) if stored else shape,
            preprocessing.background,
            preprocessing.band_axis,
            None if stored else preprocessing.center_crop,
            preprocessing.nodata,
            tuple(float(min(max(0.0, low), high)) for low, high in bounds),
            None if stored else _library_resize(preprocessing, bounds),
            bands=preprocessing.bands,
            use_metadata=preprocessing.use_metadata,
        )


def _library_resize(preprocessing: Preprocessing, bounds: np.ndarray) -> LibraryResize | None:
    if not preprocessing.resize_like:
        return None
    mode = preprocessing.crop_mode
    colour = [mean if mode == "border" else 0.0 for mean in preprocessing.mean]
    padding = tuple(tuple(low + x * (high - low) for x in colour) for low, high in bounds.tolist())
    return LibraryResize(preprocessing.resize_like, mode, preprocessing.interpolation, padding)

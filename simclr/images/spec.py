"""The target size and the options with which an image is decoded."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

# The types that images are decoded to. An image's "depth" is an index into this tuple.
DEPTHS = (np.uint8, np.uint16, np.float32)
BandAxis = Literal["auto", "first", "last"]
NoData = float | Literal["auto", "nan", "none"]  # NaN is a string, as in the settings
Library = Literal["timm", "transformers"]
CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in grey
_THUMBNAIL_SIDE = 24  # the smallest side from which a near-copy signature is computed


class LibraryResize(NamedTuple):
    """How timm or transformers resizes and crops the input of a pretrained model."""

    library: Library
    crop_mode: CropMode
    interpolation: Interpolation
    padding: tuple[tuple[float, ...], ...]  # the padding value, by depth and channel


@dataclass(frozen=True)
class DecodeSpec:
    """Everything that determines the decoded pixels. It is part of the image cache's key."""

    shape: tuple[int, int, int]  # height, width, channels
    background: tuple[int, int, int]  # the colour behind transparent pixels
    band_axis: BandAxis
    center_crop: float | None = None  # None resizes the whole image, ignoring its aspect ratio
    nodata: NoData = "auto"
    blank: tuple[float, ...] = (0.0, 0.0, 0.0)  # by depth, the fill for a channel without data
    resize: LibraryResize | None = None
    presence: bool = False  # return a mask (1 for data, 0 for no-data) instead of the pixels
    digest_pixels: bool = True  # hash the pixels, which is a fifth of a JPEG's decoding time
    bands: tuple[int, ...] | None = None
    use_metadata: bool = True
    least_side: int = 0  # JPEG draft mode keeps at least this many pixels a side
    facts_only: bool = False  # decode a thumbnail for its facts, and keep only its first pixel
    squash_above: float | None = None  # an image this many times too long is resized whole

    @property
    def has_signatures(self) -> bool:
        """Whether the decoded images are whole and large enough for near-copy signatures."""
        return not self.center_crop and min(self.shape[:2]) >= _THUMBNAIL_SIDE

    def opens_like(self, other: "DecodeSpec") -> bool:
        """Whether both find the same values in a file, however they then resize them."""
        keys = "background", "band_axis", "nodata", "presence", "bands", "use_metadata"
        channels = {self.shape[2], other.shape[2]}
        is_same = all(getattr(self, key) == getattr(other, key) for key in keys)
        return is_same and (len(channels) == 1 or channels == {1, 3})

    def thumbnail(self) -> "DecodeSpec":
        """Returns the smallest variant of this spec that has signatures."""
        shape = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, self.shape[2])
        return replace(
            self, shape=shape, center_crop=None, resize=None, facts_only=False, squash_above=None
        )

"""The preprocessing that turns images into an encoder's input. It is saved with the weights."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.images import spec
from simclr.images.spec import DecodeSpec, LibraryResize

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The names of the fields of Preprocessing that describe 16-bit (depth 1) and float (2) images.
RANGES = {1: "uint16_range", 2: "float_range"}
SEEN = {1: "uint16_seen", 2: "float_seen"}
LONG_ASPECT = 1.55  # an image is long above this aspect ratio, which 3:2 photos stay below


@dataclass(frozen=True)
class Preprocessing:
    """The size, value ranges and normalisation of an encoder's input.

    Most fields hold the resolved value of the `dataset` setting of the same name.
    """

    input_shape: tuple[int, int, int]  # height, width, channels
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stored_size: tuple[int, int] | None = None  # None decodes straight to the central crop
    center_crop: float = 1.0
    uint16_range: tuple[float, float] = (0.0, 65535.0)
    float_range: tuple[float, float] = (0.0, 1.0)
    background: tuple[int, int, int] = (255, 255, 255)
    # Older files lack the fields below, so their defaults must not change.
    band_axis: spec.BandAxis = "auto"
    nodata: spec.NoData = "auto"  # applies in addition to a file's own no-data tag
    # Without a stored size, resize to input_shape / center_crop and crop as this library does.
    resize_like: spec.Library | None = None
    crop_mode: spec.CropMode = "center"  # fit the short side, both (squash) or the long (border)
    interpolation: spec.Interpolation = "bilinear"
    bands: tuple[int, ...] | None = None  # the file's bands to keep, from 1; None keeps all
    # An image whose aspect ratio differs from the input's by more than this factor is resized
    # whole, without a crop. None crops every image.
    squash_above: float | None = None
    draft_side: int = 0  # a JPEG is decoded at a reduced size only if this many pixels remain
    # The fields below are not part of the fingerprint.
    use_metadata: bool = field(default=True, compare=False)
    # The typical 1st and 99th percentile of the training images, with white at 1. None if there
    # were no images of that depth, and empty if the user set the range, which skips the check.
    uint16_seen: tuple[float, ...] | None = field(default=None, compare=False)
    float_seen: tuple[float, ...] | None = field(default=None, compare=False)
    # Microns per pixel and side in pixels of the slide tiles used in training.
    microns: float | None = field(default=None, compare=False)
    tile_size: int | None = field(default=None, compare=False)
    check_scale: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        text = " x ".join(map(str, self.input_shape))
        if self.bands:
            text += f" (bands {', '.join(map(str, self.bands))})"
        if self.center_crop < 1:
            text += f", from the central {self.center_crop:.1%}"
        if self.resize_like and not self.stored_size:
            text += f", {self.interpolation} ({self.crop_mode})"
        if self.squash_above and self.squash_above > 1:
            text += ", long images uncropped"
        for name, values in (("mean", self.mean), ("std", self.std)):
            text += f"; {name} " + ", ".join(f"{x:.3g}" for x in values)
        if self.nodata not in ("auto", "none"):
            text += f"; no data is {float(self.nodata):g}"
        if self.microns:
            text += f"; tiles of {self.microns:g} microns a pixel"
        return text

    def decode_spec(self) -> DecodeSpec:
        """Returns how images must be decoded for this preprocessing."""
        stored, ranges, resize = self.stored_size, self.ranges.tolist(), None
        if self.resize_like and not stored:
            fill = [mean if self.crop_mode == "border" else 0.0 for mean in self.mean]
            padding = tuple(tuple(low + x * (high - low) for x in fill) for low, high in ranges)
            resize = LibraryResize(self.resize_like, self.crop_mode, self.interpolation, padding)
        return DecodeSpec(
            (*stored, self.input_shape[2]) if stored else self.input_shape,
            self.background,
            self.band_axis,
            center_crop=None if stored else self.center_crop,
            nodata=self.nodata,
            blank=tuple(min(max(0.0, low), high) for low, high in ranges),
            resize=resize,
            bands=self.bands,
            use_metadata=self.use_metadata,
            least_side=self.draft_side,
            squash_above=None if stored or self.crop_mode == "border" else self.squash_above,
        )

    def with_value_scaling_of(self, other: "Preprocessing") -> "Preprocessing":
        """Returns a copy that scales a file's values to [0, 1], and checks them, like `other`."""
        keys = (
            *(*RANGES.values(), *SEEN.values(), "background", "band_axis", "nodata", "bands"),
            *("use_metadata", "microns", "tile_size", "check_scale"),
        )
        return replace(self, **{key: getattr(other, key) for key in keys})

    def is_open(self, depth: int) -> bool:
        """Whether the range of this depth is still undecided: neither measured nor set."""
        key = RANGES[depth]
        is_default = getattr(self, key) == getattr(Preprocessing, key)
        return is_default and getattr(self, SEEN[depth]) is None

    @property
    def ranges(self) -> np.ndarray:
        """The values that map to 0 and 1 for each depth, as an array [3, 2]."""
        return np.array([(0, 255), self.uint16_range, self.float_range], np.float32)

    def bounds(self, facts: np.ndarray) -> np.ndarray:
        """Returns the values that map to 0 and 1 for each image, as an array [N, 2].

        If a 16-bit file states its significant bits, they replace the default range.
        """
        bounds = self.ranges[facts["depth"]]
        if self.uint16_range == Preprocessing.uint16_range:
            bounds[:, 1] = np.where(facts["white"], facts["white"], bounds[:, 1])
        return bounds

    def normalise_(self, views: Tensor) -> Tensor:
        mean, std = _mean_and_std(self.mean, self.std, views.device)
        return views.sub_(mean).div_(std)

    def denormalise(self, views: Tensor) -> Tensor:
        mean, std = _mean_and_std(self.mean, self.std, views.device)
        return views * std + mean


@lru_cache(maxsize=16)
def _mean_and_std(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([mean, std], dtype=torch.float32, device=device)[:, :, None, None]


class Pixels(NamedTuple):
    """A batch of decoded images, not yet converted to float or normalised."""

    values: Tensor  # [B, H, W, C]
    bounds: Tensor  # [B, 2] the values that map to 0 and 1
    sizes: np.ndarray  # [B, 2] the original height and width, from which crops are drawn

    def rows(self, start: int, stop: int) -> "Pixels":
        return Pixels(self.values[start:stop], self.bounds[start:stop], self.sizes[start:stop])

"""An opened image at its original size and depth, and the handling of its channels."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from simclr.images.spec import BandAxis
from simclr.io.errors import UserError

MAX_PIXELS = 500_000_000
MAX_CHANNELS = 1024
MICRONS_KEY = "simclr:microns"  # the PNG text chunk in which a slide's tile records its scale
_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
# TIFF tags of a georeferenced image: pixel scale, tie points, transformation, geo keys and RPC.
GEO_TAGS = (33550, 33922, 34264, 34735, 50844, _GDAL_NODATA)
# Channels that are in memory together: an [H, W, C] array, or a PIL image in L, LA, RGB or RGBA.
Block = Image.Image | np.ndarray


class TooLargeError(UserError):
    """An image that is too large to decode. Unlike a damaged image, it stops the command."""

    def __str__(self) -> str:
        remedy = "Cut it into tiles with python -m simclr.tile, or move it out of the data"
        return f"{self.args[0]}. {remedy}."


class BandError(ValueError):
    """An image whose channels do not match the encoder's. The arguments are cause and remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class RawImage(NamedTuple):
    """An opened image before any resizing, with its file's metadata."""

    blocks: Iterable[Block]  # a multi-page TIFF reads its pages lazily, so iterate only once
    size: tuple[int, int]  # the original height and width; a JPEG's block may be smaller
    bands: int  # the number of channels, without alpha
    has_alpha: bool = False  # if so there is one block, and alpha is its last channel
    nodata: float | None = None  # from the file's own tag
    is_tiff: bool = False
    profile: bytes | None = None  # the ICC profile
    white: int = 0  # the maximum value of a 16-bit file that states fewer significant bits
    scales: Mapping[int, tuple[float, float]] = {}  # scale and offset, by channel from 0
    microns: float = 0.0  # per pixel, if the image is a tile of a slide
    # The fraction of the block's height and width that the image fills. Draft mode rounds up.
    coverage: tuple[float, float] = (1.0, 1.0)

    def with_alpha_as_data(self) -> "RawImage":
        return self._replace(bands=self.bands + 1, has_alpha=False)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLargeError(f"it is {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif" or not math.prod(shape):
        raise ValueError(f"an array of {dtype} and shape {shape} is not an image")
    if shape[2] > MAX_CHANNELS:
        raise ValueError(f"it has {shape[2]:,} bands, over the limit of {MAX_CHANNELS:,}")


def from_array(array: np.ndarray, has_alpha: bool = False) -> RawImage:
    check_array(array.shape, array.dtype)
    height, width, channels = array.shape
    return RawImage([array], (height, width), channels - has_alpha, has_alpha)


def planes(block: Block) -> Iterator[np.ndarray]:
    """Yields the channels [H, W] one at a time, to avoid a second copy of the whole image."""
    for channel in range(block.shape[2] if isinstance(block, np.ndarray) else len(block.mode)):
        yield plane(block, channel)


def plane(block: Block, channel: int) -> np.ndarray:
    if isinstance(block, Image.Image):
        return np.asarray(block.getchannel(channel))
    return np.ascontiguousarray(block[:, :, channel])


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to an array."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(array, axes)


def channels_last(array: np.ndarray, band_axis: BandAxis) -> np.ndarray:
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3:
        raise ValueError(f"its shape is {array.shape}, which is not one image")
    return np.moveaxis(array, 0, -1) if is_channels_first(array.shape, band_axis) else array


def is_channels_first(shape: tuple[int, ...], band_axis: BandAxis) -> bool:
    if band_axis != "auto":
        return band_axis == "first"
    first, middle, last = shape
    # If exactly two adjacent axes are equal, they are the sides of a square image.
    is_square = (first == middle) != (middle == last) and min(first, last) > 4
    return middle == last if is_square else first < last


def listed(bands: Sequence[int]) -> str:
    """Formats band numbers as the setting `dataset.bands` takes them."""
    return ",".join(map(str, bands))


def select_channels(opened: RawImage, chosen: tuple[int, ...] | None, count: int) -> RawImage:
    """Keeps the `chosen` bands, and checks that they suit an encoder of `count` channels.

    Grey and RGB are interchangeable: the caller converts between them after resizing.
    """
    if chosen and not (opened.bands == 1 and len(chosen) == 3 >= max(chosen) > 1):
        opened = _pick_bands(opened, chosen)
    elif opened.has_alpha and opened.bands + 1 == count != 3:
        opened = opened.with_alpha_as_data()
    present = opened.bands
    if present == count or {present, count} == {1, 3}:
        return opened
    if present < count:
        remedy = f"Give images with all {count}, or use an encoder of {present} bands"
    elif count != 3:
        remedy = f"Name the {count} that the encoder takes as dataset.bands, counting from 1"
    else:
        rgb = rgb_bands(present)
        others = [band for band in range(1, present + 1) if band not in rgb]
        remedy = (
            f"Name red, green and blue, as in dataset.bands={listed(rgb)}. To train RGB weights on "
            f"more, name those after them, as in dataset.bands={listed(rgb + others)}"
        )
    raise BandError(f"it has {present} bands where {count} are expected", remedy)


def rgb_bands(count: int) -> list[int]:
    """Guesses the red, green and blue bands, from 1. Twelve or 13 bands suggest Sentinel-2."""
    return [4, 3, 2] if count in (12, 13) else [1, 2, 3]


def _pick_bands(opened: RawImage, chosen: tuple[int, ...]) -> RawImage:
    """Keeps only the chosen bands. Alpha remains transparency unless it is one of them."""
    present = opened.bands + opened.has_alpha
    if max(chosen) > present:
        raise BandError(
            f"it has {present} bands, and the encoder reads band {max(chosen)}",
            f"Change dataset.bands from {listed(chosen)} to where these images keep those bands",
        )
    has_alpha = opened.has_alpha and present not in chosen
    wanted = (*chosen, present) if has_alpha else chosen
    every = (values for block in opened.blocks for values in planes(block))
    kept = {band: values for band, values in enumerate(every, 1) if band in wanted}
    block = np.dstack([kept[band] for band in wanted])
    scales = {at: opened.scales[b - 1] for at, b in enumerate(chosen) if b - 1 in opened.scales}
    return opened._replace(
        blocks=[block], bands=len(chosen), has_alpha=has_alpha, scales=scales, profile=None
    )


def with_geotiff_tags(opened: RawImage, tag: Callable[[int], Any]) -> RawImage:
    """Adds the no-data value, scales and offsets from TIFF tags. `tag` looks one up by its code."""
    opened = opened._replace(is_tiff=True, scales=_gdal_scales(tag(_GDAL_METADATA) or ""))
    if text := str(tag(_GDAL_NODATA) or "").strip("\0 "):
        opened = opened._replace(nodata=float(text.replace(",", ".")))
    # By default GDAL marks any fourth 8-bit band as alpha.
    if opened.has_alpha and any(tag(code) is not None for code in (*GEO_TAGS, _GDAL_METADATA)):
        (block,) = opened.blocks
        if not is_mask(plane(block, opened.bands)):
            return opened.with_alpha_as_data()
    return opened


def _gdal_scales(metadata: str) -> dict[int, tuple[float, float]]:
    """The scale and offset of each band for which they are not 1 and 0."""
    if 'role="scale"' not in metadata and 'role="offset"' not in metadata:
        return {}
    stated = {
        (int(item.get("sample", 0)), item.get("role")): float(item.text or "")
        for item in ElementTree.fromstring(metadata.strip("\0"))
        if item.get("role") in ("scale", "offset")
    }
    pairs = {b: (stated.get((b, "scale"), 1.0), stated.get((b, "offset"), 0.0)) for b, _ in stated}
    return {band: pair for band, pair in pairs.items() if pair != (1, 0)}


def is_mask(alpha: np.ndarray) -> bool:
    """Whether an alpha channel is nearly all fully clear or fully opaque."""
    return _clear_or_opaque_fraction(alpha) >= 0.9


def is_data(alpha: np.ndarray) -> bool:
    """Whether an alpha channel is rarely clear or opaque, like a band of near infrared."""
    return _clear_or_opaque_fraction(alpha) < 0.05 and alpha.min() < alpha.max()


def _clear_or_opaque_fraction(alpha: np.ndarray) -> float:
    return float(np.count_nonzero((alpha == 0) | (alpha == opaque(alpha.dtype))) / alpha.size)


def opaque(dtype: np.dtype) -> int:
    """The alpha value of an opaque pixel."""
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else 1

"""An image at its own depth with all its bands, made from an array or a Pillow image."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from simclr.images.color_profiles import in_srgb
from simclr.images.spec import BandAxis
from simclr.io.errors import UserError

MAX_PIXELS = 500_000_000
MAX_BANDS = 1024
CUT_IT = "Cut it into tiles with python -m simclr.tile, or move it out of the data."
MICRONS_KEY = "simclr:microns"  # of a PNG's text
# Bands that are in memory together: an [H, W, C] array, or a PIL image in L, LA, RGB or RGBA.
Block = Image.Image | np.ndarray


class TooLargeError(UserError):
    """An image that is too large to decode, which stops the command."""


class RawImage(NamedTuple):
    """An opened image before any resizing, with what its file says about its values."""

    blocks: Iterable[Block]  # a stack reads each page as it is asked for, and only once
    size: tuple[int, int]  # the true height and width, though a JPEG's block may be reduced
    bands: int  # without alpha
    has_alpha: bool = False  # if so there is one block, and that is its last band
    nodata: float | None = None  # by the file's own tag
    is_tiff: bool = False
    profile: bytes | None = None  # ICC
    white: int = 0  # the highest value of a 16-bit file that states fewer significant bits
    scales: Mapping[int, tuple[float, float]] = {}  # scale and offset, by band from 0
    microns: float = 0.0  # of a pixel, in a tile that was cut from a slide
    # The share of the block's height and width that is image. A reduced JPEG is rounded up.
    coverage: tuple[float, float] = (1.0, 1.0)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLargeError(
            f"it is {width} x {height} pixels, over the limit of {MAX_PIXELS:,}. {CUT_IT}"
        )


def from_array(array: np.ndarray, has_alpha: bool = False) -> RawImage:
    check_array(array.shape, array.dtype)
    height, width, bands = array.shape
    return RawImage([array], (height, width), bands - has_alpha, has_alpha)


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif" or not math.prod(shape):
        raise ValueError(f"an array of {dtype} and shape {shape} is not an image")
    if shape[2] > MAX_BANDS:
        raise ValueError(f"it has {shape[2]:,} bands, over the limit of {MAX_BANDS:,}")


def planes(block: Block) -> Iterator[np.ndarray]:
    """Yields each band, [H, W], so that nothing needs a second copy of them all."""
    for band in range(block.shape[2] if isinstance(block, np.ndarray) else len(block.mode)):
        yield plane(block, band)


def plane(block: Block, band: int) -> np.ndarray:
    if isinstance(block, Image.Image):
        return np.asarray(block.getchannel(band))
    return np.ascontiguousarray(block[:, :, band])


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """The array turned as its EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(array, axes)


def bands_last(array: np.ndarray, band_axis: BandAxis) -> np.ndarray:
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3:
        raise ValueError(f"its shape is {array.shape}, which is not one image")
    return np.moveaxis(array, 0, -1) if has_bands_first(array.shape, band_axis) else array


def has_bands_first(shape: tuple[int, ...], band_axis: BandAxis) -> bool:
    if band_axis != "auto":
        return band_axis == "first"
    first, middle, last = shape
    # Where just two neighbouring sides are equal, they are a square tile's.
    square = (first == middle) != (middle == last) and min(first, last) > 4
    return middle == last if square else first < last


class BandError(ValueError):
    """An image whose bands are not those of the encoder. Its arguments are cause and remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


def listed(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))


def with_bands(opened: RawImage, chosen: tuple[int, ...] | None, count: int) -> RawImage:
    """The image with the bands for an encoder of `count`. Grey and colour stand for each other."""
    if chosen and not (opened.bands == 1 and len(chosen) == 3 >= max(chosen) > 1):
        opened = _picked(opened, chosen)
    elif opened.has_alpha and opened.bands + 1 == count != 3:  # the caller counts it as data
        opened = opened._replace(bands=count, has_alpha=False)
    if opened.bands != count and {opened.bands, count} != {1, 3}:
        raise BandError(
            f"it has {opened.bands} bands where {count} are expected", _remedy(opened.bands, count)
        )
    return opened


def _remedy(present: int, count: int) -> str:
    if present < count:
        return f"Give images with all {count}, or use an encoder of {present} bands"
    if count != 3:
        return f"Name the {count} that the encoder takes as dataset.bands, counting from 1"
    rgb = (4, 3, 2) if present in (12, 13) else (1, 2, 3)  # as Sentinel-2 has them
    everything = (*rgb, *(band for band in range(1, present + 1) if band not in rgb))
    return (
        f"Name red, green and blue, as in dataset.bands={listed(rgb)}. To train RGB weights on "
        f"more, name those after them, as in dataset.bands={listed(everything)}"
    )


def _picked(opened: RawImage, chosen: tuple[int, ...]) -> RawImage:
    """The chosen bands alone. Alpha stays transparency unless it is one of them."""
    present = opened.bands + opened.has_alpha
    if max(chosen) > present:
        raise BandError(
            f"it has {present} bands, and the encoder reads band {max(chosen)}",
            f"Change dataset.bands from {listed(chosen)} to where these images keep those bands",
        )
    has_alpha = opened.has_alpha and present not in chosen
    wanted = [*chosen, *[present] * has_alpha]
    every = (values for block in opened.blocks for values in planes(block))
    kept = {band: values for band, values in enumerate(every, 1) if band in wanted}
    block = np.dstack([kept[band] for band in wanted])
    scales = {at: opened.scales[b - 1] for at, b in enumerate(chosen) if b - 1 in opened.scales}
    return opened._replace(
        blocks=[block], bands=len(chosen), has_alpha=has_alpha, scales=scales, profile=None
    )


_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
# The numbers are pixel scale, tie points, transformation, geo keys and RPC coefficients.
_MAP_TAGS = (33550, 33922, 34264, 34735, _GDAL_METADATA, 50844, _GDAL_NODATA)
_MASK_SHARE = 0.9  # the rest allows for a mask's soft edge
_DATA_SHARE = 0.05


def with_map_tags(opened: RawImage, tag: Callable[[int], Any]) -> RawImage:
    """The image with what GeoTIFF's and GDAL's tags state. `tag` gives a value, or None."""
    opened = opened._replace(is_tiff=True, scales=_gdal_scales(tag(_GDAL_METADATA) or ""))
    if text := str(tag(_GDAL_NODATA) or "").strip("\0 "):
        opened = opened._replace(nodata=float(text.replace(",", ".")))
    # GDAL calls any fourth 8-bit band alpha, unless it is told otherwise.
    if opened.has_alpha and any(tag(code) is not None for code in _MAP_TAGS):
        (block,) = opened.blocks
        if not is_mask(plane(block, opened.bands)):
            return opened._replace(bands=opened.bands + 1, has_alpha=False)
    return opened


def _gdal_scales(metadata: str) -> dict[int, tuple[float, float]]:
    """The scale and offset of each band that has other ones than 1 and 0."""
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
    """Whether nearly all of an alpha band is fully clear or fully opaque."""
    return _extreme_share(alpha) >= _MASK_SHARE


def without_false_alpha(opened: RawImage) -> RawImage:
    """The image with its alpha as a band, if that varies but is hardly ever clear or opaque.

    tifffile marks any fourth band as alpha, such as near infrared.
    """
    if not opened.has_alpha:
        return opened
    (block,) = opened.blocks
    alpha = plane(block, opened.bands)
    is_data = _extreme_share(alpha) < _DATA_SHARE and alpha.min() < alpha.max()
    return opened._replace(bands=opened.bands + 1, has_alpha=False) if is_data else opened


def _extreme_share(alpha: np.ndarray) -> float:
    return float(np.count_nonzero((alpha == 0) | (alpha == opaque(alpha.dtype))) / alpha.size)


def opaque(dtype: np.dtype) -> int:
    """The alpha of an opaque pixel."""
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else 1


_PILLOW_LIMIT = threading.Lock()


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Lifts Pillow's limit, which some cameras exceed. It is global, so threads take turns."""
    with _PILLOW_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_header(file: IO[bytes], page: int = 0) -> Image.Image:
    """An image of any format that Pillow reads, whose pixels have yet to be loaded."""
    try:
        with _without_pillows_limit():
            image = Image.open(file)
            if page:
                image.seek(page)
    except UnidentifiedImageError:
        raise ValueError("it is not an image of a known format") from None
    if image.format == "EPS":
        raise ValueError("it is PostScript, which is a program and is not run")
    check_size(image.height, image.width)
    return image


def open_with_pillow(
    file: IO[bytes], at_least: int | None, use_metadata: bool, page: int = 0
) -> RawImage:
    image = read_header(file, page)
    size, is_tiff = image.size, image.format == "TIFF"
    if at_least and min(size) >= 2 * at_least:
        image.draft(None, (at_least, at_least))
    with _without_pillows_limit() if is_tiff else nullcontext():  # which is checked again
        image.load()
    return from_pillow(image, image.size if is_tiff else size, use_metadata)


def from_pillow(image: Image.Image, size: tuple[int, int], use_metadata: bool) -> RawImage:
    opened = _upright_in_a_plain_mode(image, size, use_metadata)
    # A palette's no-data value is an index, which means nothing once it has become a colour.
    is_tagged = image.format == "TIFF" and image.mode != "P"
    return with_map_tags(opened, image.getexif().get) if is_tagged else opened


def _upright_in_a_plain_mode(
    image: Image.Image, size: tuple[int, int], use_metadata: bool
) -> RawImage:
    width, height = size
    is_netpbm = image.format == "PPM"
    is_bare = image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info
    orientation = 1 if is_bare else image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
        height, width = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
    if image.mode.startswith(("I", "F")):
        # Pillow stretches a deep PGM file to 16 bits, and holds those in 32.
        dtype = np.uint16 if is_netpbm and image.mode == "I" else None
        return from_array(np.asarray(image, dtype)[:, :, None])
    profile, microns = image.info.get("icc_profile"), float(image.info.get(MICRONS_KEY, 0))
    colour = "L" if image.mode in ("1", "L", "LA") else "RGB"
    has_alpha = image.has_transparency_data
    mode = colour + "A" * has_alpha
    if profile and use_metadata and image.mode == "CMYK":  # other modes wait until they are resized
        image = in_srgb(image, profile)
    block = image if image.mode == mode else image.convert(mode)
    scale = 2 ** round(math.log2(width / image.width))
    coverage = (height / scale / image.height, width / scale / image.width)
    opened = RawImage([block], (height, width), len(colour), has_alpha)
    return opened._replace(profile=profile, microns=microns, coverage=coverage)

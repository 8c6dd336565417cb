"""An image at its own depth with all its bands, made from an array or a Pillow image."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from simclr._errors import UserError

MAX_PIXELS = 500_000_000
MAX_BANDS = 1024
CUT_IT = "Cut it into tiles with python -m simclr.tile, or move it out of the data."
BandAxis = Literal["auto", "first", "last"]
# Bands that are in memory together: an [H, W, C] array, or a PIL image in L, LA, RGB or RGBA.
Block = Image.Image | np.ndarray


class TooLargeError(UserError):
    pass


class Opened(NamedTuple):
    blocks: Iterable[Block]  # a stack reads each page as it is asked for, and only once
    size: tuple[int, int]  # the true height and width, though a JPEG's block may be reduced
    bands: int  # without alpha
    has_alpha: bool = False  # if so there is one block, and that is its last band
    nodata: float | None = None  # by the file's own tag
    is_tiff: bool = False


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLargeError(
            f"it is {width} x {height} pixels, over the limit of {MAX_PIXELS:,}. {CUT_IT}"
        )


def from_array(array: np.ndarray, has_alpha: bool = False) -> Opened:
    check_array(array.shape, array.dtype)
    height, width, bands = array.shape
    return Opened([array], (height, width), bands - has_alpha, has_alpha)


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif" or not math.prod(shape):
        raise ValueError(f"an array of {dtype} and shape {shape} is not an image")
    if shape[2] > MAX_BANDS:
        raise ValueError(f"it has {shape[2]:,} bands, over the limit of {MAX_BANDS:,}")


def planes(block: Block) -> Iterator[np.ndarray]:
    """Each band, [H, W], so that nothing needs a second copy of them all."""
    for band in range(block.shape[2] if isinstance(block, np.ndarray) else len(block.mode)):
        yield plane(block, band)


def plane(block: Block, band: int) -> np.ndarray:
    if isinstance(block, Image.Image):
        return np.asarray(block.getchannel(band))
    return np.ascontiguousarray(block[:, :, band])


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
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


def with_bands(opened: Opened, chosen: tuple[int, ...] | None, count: int) -> Opened:
    """For an encoder of `count` bands. Grey and colour stand for each other."""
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


def _picked(opened: Opened, chosen: tuple[int, ...]) -> Opened:
    """As if the file held only those. Alpha stays transparency unless it is one of them."""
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
    return opened._replace(blocks=[block], bands=len(chosen), has_alpha=has_alpha)


_GDAL_NODATA = 42113
# Pixel scale, tie points, transformation, geo keys, GDAL's metadata, RPC coefficients.
_MAP_TAGS = (33550, 33922, 34264, 34735, 42112, 50844, _GDAL_NODATA)
_MASK_SHARE = 0.9  # the rest allows for a mask's soft edge


def with_map_tags(opened: Opened, tag: Callable[[int], Any]) -> Opened:
    """`tag` gives the value of a TIFF tag, or None."""
    opened = opened._replace(is_tiff=True)
    if text := str(tag(_GDAL_NODATA) or "").strip("\0 "):
        opened = opened._replace(nodata=float(text.replace(",", ".")))
    # GDAL calls any fourth 8-bit band alpha, unless it is told otherwise.
    if opened.has_alpha and any(tag(code) is not None for code in _MAP_TAGS):
        (block,) = opened.blocks
        if not is_mask(plane(block, opened.bands)):
            return opened._replace(bands=opened.bands + 1, has_alpha=False)
    return opened


def is_mask(alpha: np.ndarray) -> bool:
    """Whether nearly all of it is fully clear or fully opaque."""
    extreme = np.count_nonzero(alpha == 0) + np.count_nonzero(alpha == opaque(alpha.dtype))
    return bool(extreme >= _MASK_SHARE * alpha.size)


def opaque(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else 1


_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


def open_with_pillow(file: IO[bytes], at_least: int | None, page: int = 0) -> Opened:
    # Pillow's own limit is below what some cameras take.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(file, formats=_FORMATS)
        image.seek(page)
        size = image.size
        check_size(image.height, image.width)
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
    except UnidentifiedImageError:
        raise ValueError("it is not an image of a known format") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    return from_pillow(image, size if image.format != "TIFF" else image.size)


def from_pillow(image: Image.Image, size: tuple[int, int]) -> Opened:
    opened = _upright_in_a_plain_mode(image, size)
    # A palette's no-data value is an index, which means nothing once it has become a colour.
    is_tagged = image.format == "TIFF" and image.mode != "P"
    return with_map_tags(opened, image.getexif().get) if is_tagged else opened


def _upright_in_a_plain_mode(image: Image.Image, size: tuple[int, int]) -> Opened:
    width, height = size
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
        height, width = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
    if image.mode.startswith(("I", "F")):
        return from_array(np.asarray(image)[:, :, None])
    colour = "L" if image.mode in ("1", "L", "LA") else "RGB"
    has_alpha = image.has_transparency_data
    mode = colour + "A" * has_alpha
    block = image if image.mode == mode else image.convert(mode)
    return Opened([block], (height, width), len(colour), has_alpha)

"""Opens an image of any supported format at its own depth, upright, with all its bands."""

import io
import math
import os
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from simclr._errors import UserError

MAX_PIXELS = 500_000_000
MAX_BANDS = 1024
BandAxis = Literal["auto", "first", "last"]
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


class TooLargeError(UserError):
    pass


class Opened(NamedTuple):
    """Pixels are a PIL image in L or RGB, or an [H, W, C] array; either may be reduced."""

    pixels: Image.Image | np.ndarray
    size: tuple[int, int]  # the true height and width
    alpha: np.ndarray | None = None  # [H, W, 1]

    @property
    def bands(self) -> int:
        if isinstance(self.pixels, np.ndarray):
            return int(self.pixels.shape[2])
        return len(self.pixels.mode)


def open_image(raw: Any, band_axis: BandAxis, at_least: int) -> Opened:
    """JPEGs may come back reduced, to no less than `at_least` pixels a side."""
    if isinstance(raw, str | os.PathLike):
        with open(raw, "rb") as file:
            raw = file.read()
    if isinstance(raw, Image.Image):
        return _from_pillow(raw, raw.size)
    if not isinstance(raw, bytes):
        if isinstance(raw, torch.Tensor):
            raw = (raw.float() if raw.is_floating_point() else raw).numpy(force=True)
        return _from_array(_bands_last(np.asarray(raw), band_axis))
    if not raw:
        raise ValueError("the file is empty")
    if raw[:4] in _TIFF_MAGIC and (opened := _open_tiff(raw, band_axis)):
        return opened
    if raw[:4] == b"\x89PNG" and raw[24:25] == b"\x10":
        return _open_deep_png(raw)
    return _open_with_pillow(raw, at_least)


def _check_size(*sides: int) -> None:
    if math.prod(sides) > MAX_PIXELS:
        raise TooLargeError(
            f"it is {' x '.join(map(str, sides))} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into tiles, or move it out of the data."
        )


def _open_with_pillow(raw: bytes, at_least: int) -> Opened:
    # Pillow's own limit is below what some cameras take.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(io.BytesIO(raw), formats=_PILLOW_FORMATS)
        size = image.size
        _check_size(*size)
        image.draft(None, (at_least, at_least))
        image.load()
    except UnidentifiedImageError:
        raise ValueError("it is not an image of a known format") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    return _from_pillow(image, size if image.format != "TIFF" else image.size)


def _from_pillow(image: Image.Image, size: tuple[int, int]) -> Opened:
    width, height = size
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
        height, width = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
    if image.mode.startswith(("I", "F")):
        return _from_array(np.asarray(image)[:, :, None])
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layers = np.asarray(image.convert(f"{mode}A"))
        return Opened(layers[:, :, :-1], (height, width), layers[:, :, -1:])
    return Opened(image if image.mode == mode else image.convert(mode), (height, width))


def _open_deep_png(raw: bytes) -> Opened:
    """Pillow would keep only the upper byte of 16-bit colour."""
    import imagecodecs

    _check_size(int.from_bytes(raw[16:20], "big"), int.from_bytes(raw[20:24], "big"))
    array = np.atleast_3d(imagecodecs.png_decode(raw))
    if b"eXIf" in raw:
        exif = Image.open(io.BytesIO(raw)).getexif()
        array = _upright(array, exif.get(ExifTags.Base.Orientation, 1))
    return _from_array(array, has_alpha=array.shape[2] in (2, 4))


def _open_tiff(raw: bytes, band_axis: BandAxis) -> Opened | None:
    """None for the colour models that Pillow converts: palette, CMYK, YCbCr and bilevel."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(raw)) as tiff:
        if not tiff.pages:
            raise ValueError("the TIFF file is cut short")
        page, series = tiff.pages.first, tiff.series[0]
        _check_size(page.imagewidth, page.imagelength)
        if max(np.add(page.dataoffsets, page.databytecounts)) > len(raw):
            raise ValueError("the TIFF file is cut short")
        kinds = tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISBLACK, kinds.RGB) or page.bitspersample < 8:
            if page.bitspersample <= 8:
                return None
            if page.photometric != kinds.MINISWHITE or not page.dtype or page.dtype.kind != "u":
                raise ValueError(f"it has {page.bitspersample} bits in an unsupported colour model")
        if page.samplesperpixel > 1:
            array = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        else:  # further pages, if there are any, are bands
            _check_size(*(series.shape if series.size > 16 * MAX_PIXELS else ()))
            array = _bands_last(series.asarray(), "first" if series.axes == "CYX" else band_axis)
        if page.photometric == kinds.MINISWHITE:
            array = (2**page.bitspersample - 1) - array
        has_alpha = page.extrasamples in ((1,), (2,)) and array.shape[2] in (2, 4)
        return _from_array(_upright(array, page.tags.valueof("Orientation", 1)), has_alpha)


def _upright(array: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(array, axes)


def _bands_last(array: np.ndarray, band_axis: BandAxis) -> np.ndarray:
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3:
        raise ValueError(f"its shape is {array.shape}, which is not one image")
    first, middle, last = array.shape
    if band_axis == "auto":
        # Where just two neighbouring sides are equal, they are a square tile's.
        square = (first == middle) != (middle == last) and min(first, last) > 4
        band_axis = "first" if (middle == last if square else first < last) else "last"
    return np.moveaxis(array, 0, -1) if band_axis == "first" else array


def _from_array(array: np.ndarray, has_alpha: bool = False) -> Opened:
    if array.dtype.kind not in "buif" or not array.size or array.shape[2] > MAX_BANDS:
        raise ValueError(f"an array of {array.dtype} and shape {array.shape} is not an image")
    if array.dtype.kind == "b":
        array = array * np.uint8(255)
    elif array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    elif not np.isfinite(array := array.astype(np.float32, copy=False)).all():
        raise ValueError("it holds NaN or infinite values; fill them first")
    size = (array.shape[0], array.shape[1])
    return Opened(array[:, :, :-1], size, array[:, :, -1:]) if has_alpha else Opened(array, size)

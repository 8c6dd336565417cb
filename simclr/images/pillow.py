"""Opens the formats that Pillow reads, upright and in a grey or RGB mode."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from simclr.images.color_profiles import in_srgb
from simclr.images.raw_image import MICRONS_KEY, RawImage, check_size, from_array, with_geotiff_tags

_LIMIT_LOCK = threading.Lock()


@contextmanager
def _without_pixel_limit() -> Iterator[None]:
    """Lifts Pillow's global pixel limit, which some cameras exceed. `check_size` replaces it."""
    with _LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_header(file: IO[bytes], page: int = 0) -> Image.Image:
    """Opens and checks an image without loading its pixels."""
    try:
        with _without_pixel_limit():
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
    with _without_pixel_limit() if is_tiff else nullcontext():  # a TIFF checks it again on load
        image.load()
    return from_pillow(image, image.size if is_tiff else size, use_metadata)


def from_pillow(image: Image.Image, size: tuple[int, int], use_metadata: bool) -> RawImage:
    """Wraps a PIL image. `size` is its width and height before any draft-mode reduction."""
    opened = _convert(image, *size, use_metadata)
    # A palette's no-data value is an index, which is meaningless after conversion to RGB.
    is_tagged = image.format == "TIFF" and image.mode != "P"
    return with_geotiff_tags(opened, image.getexif().get) if is_tagged else opened


def _convert(image: Image.Image, width: int, height: int, use_metadata: bool) -> RawImage:
    is_netpbm = image.format == "PPM"
    lacks_exif = image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info
    orientation = 1 if lacks_exif else image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
        height, width = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
    if image.mode.startswith(("I", "F")):
        # Pillow scales a PGM file of over 8 bits to 16 bits, but stores it as 32-bit integers.
        dtype = np.uint16 if is_netpbm and image.mode == "I" else None
        return from_array(np.asarray(image, dtype)[:, :, None])
    profile, microns = image.info.get("icc_profile"), float(image.info.get(MICRONS_KEY, 0))
    colour = "L" if image.mode in ("1", "L", "LA") else "RGB"
    has_alpha = image.has_transparency_data
    mode = f"{colour}A" if has_alpha else colour
    if profile and use_metadata and image.mode == "CMYK":  # other modes are converted once resized
        image = in_srgb(image, profile)
    block = image if image.mode == mode else image.convert(mode)
    scale = 2 ** round(math.log2(width / image.width))
    coverage = (height / scale / image.height, width / scale / image.width)
    opened = RawImage([block], (height, width), len(colour), has_alpha)
    return opened._replace(profile=profile, microns=microns, coverage=coverage)

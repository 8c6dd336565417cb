"""The formats and colour models that Pillow reads."""

from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from simclr._data.geotiff import with_map_tags
from simclr._data.opened import Opened, check_size, from_array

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

"""Opens the formats that Pillow reads, upright and in a grey or RGB mode.

It also converts colours from a file's ICC profile to sRGB, the space that encoders are trained in.
"""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from simclr.images.formats import HEAD_BYTES, HEIF, file_content
from simclr.images.raw_image import MICRONS_KEY, RawImage, check_size, from_array, with_geotiff_tags

_LIMIT_LOCK = threading.Lock()
_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by the profile's colour space
_ROUNDING = 2  # levels by which variants of the sRGB profile differ from each other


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
        file.seek(0)
        if not HEIF.match(file.read(HEAD_BYTES)):
            raise ValueError("it is not an image of a known format") from None
        from pillow_heif import HeifImageFile  # used directly, so the host's Pillow gets no plugin

        file.seek(0)
        image = HeifImageFile(file)  # it rotates the pixels, and resets the EXIF orientation
    if image.format == "EPS":
        raise ValueError("it is PostScript, which is a program and is not run")
    check_size(image.height, image.width)
    return image


def open_with_pillow(
    file: IO[bytes], at_least: int | None, use_metadata: bool, page: int = 0
) -> RawImage:
    image = read_header(file, page)
    size, is_tiff = image.size, image.format == "TIFF"
    if at_least and isinstance(image, JpegImageFile) and min(size) >= 2 * at_least:
        image.draft(None, (at_least, at_least))
    with _without_pixel_limit() if is_tiff else nullcontext():  # a TIFF checks it again on load
        image.load()
    return from_pillow(image, image.size if is_tiff else size, use_metadata)


def unread_jpeg(image: Any) -> bytes | None:
    """The file behind a PIL JPEG that is not loaded yet, and so cannot have been edited."""
    if not isinstance(image, JpegImageFile) or image.decoderconfig or image.tell():
        return None  # the caller may have chosen a draft size, or a later frame
    return file_content(image.fp) if image.tile else None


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
        image = _in_srgb(image, profile)
    block = image if image.mode == mode else image.convert(mode)
    scale = 2 ** round(math.log2(width / image.width))
    coverage = (height / scale / image.height, width / scale / image.width)
    opened = RawImage([block], (height, width), len(colour), has_alpha)
    return opened._replace(profile=profile, microns=microns, coverage=coverage)


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts an image to sRGB. Like image viewers, it ignores a damaged or mismatched profile."""
    transform = srgb_transform(profile) if _MODES.get(profile[16:20]) == image.mode else None
    return ImageCms.applyTransform(image, transform) or image if transform else image


def values_in_srgb(values: np.ndarray, profile: bytes) -> np.ndarray:
    """Converts an 8-bit or 16-bit array [H, W, C] to sRGB. A grey image keeps its one channel."""
    channels = values.shape[2]
    mode = {1: "L", 3: "RGB"}.get(channels)
    if not mode or mode != _MODES.get(profile[16:20]) or not srgb_transform(profile):
        return values
    pixels = np.ascontiguousarray(values[:, :, 0] if channels == 1 else values)
    if values.dtype == np.uint8:
        return np.asarray(_in_srgb(Image.fromarray(pixels), profile))[:, :, :channels]
    import imagecodecs  # Pillow converts only 8 bits

    spaces = {"colorspace": "gray" if channels == 1 else "rgb", "outcolorspace": "rgb"}
    srgb = imagecodecs.cms_profile("srgb")
    return imagecodecs.cms_transform(pixels, profile, srgb, **spaces)[:, :, :channels]


@lru_cache(maxsize=16)
def srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """The transform from a profile to sRGB, or None if it would change nothing."""
    if not (mode := _MODES.get(profile[16:20])):
        return None
    try:
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # threads share it
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    colours = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    trial = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None

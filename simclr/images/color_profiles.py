"""Converts colours from a file's ICC profile to sRGB, the space that encoders are trained in."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by the profile's colour space
_ROUNDING = 2  # levels by which variants of the sRGB profile differ from each other


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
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
        return np.asarray(in_srgb(Image.fromarray(pixels), profile))[:, :, :channels]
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
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # so that threads can share it
        )
    except ImageCms.PyCMSError:
        return None
    colours = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    trial = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None

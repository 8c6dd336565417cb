"""Brings a picture or a band to its decoded size: in our own way, or in a model library's."""

import math

import numpy as np
from PIL import Image

from simclr.images.spec import DecodeSpec, LibraryResize

_FILTERS = {name.lower(): value for name, value in Image.Resampling.__members__.items()}
_LONGEST_STRIP = 64  # in crops; the ends of a longer one are not resized just to be cut off
_LEAST_WEIGHT = 1e-3


def resized(image: Image.Image, spec: DecodeSpec, smooth: bool = False) -> Image.Image:
    """The image at the decoded size, or short of it where a library pads.

    `smooth` allows no negative weights.
    """
    height, width, _ = spec.shape
    if spec.resize:
        interpolation = "bilinear" if smooth else spec.resize.interpolation
        return _resized_then_cropped(image, spec, _FILTERS[interpolation])
    box = None
    if spec.center_crop:
        scale = min(image.height / height, image.width / width) * spec.center_crop
        left = max(0.0, (image.width - width * scale) / 2)
        top = max(0.0, (image.height - height * scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BILINEAR, box)


def keeps_size(array: np.ndarray, spec: DecodeSpec) -> bool:
    return array.shape[:2] == spec.shape[:2] and spec.center_crop in (None, 1)


def resized_plane(plane: np.ndarray, spec: DecodeSpec, smooth: bool = False) -> np.ndarray:
    if keeps_size(plane, spec):
        return plane
    image = Image.fromarray(plane if plane.dtype == np.uint8 else np.asarray(plane, np.float32))
    return rounded(np.asarray(resized(image, spec, smooth)), plane.dtype)


def resized_around(
    plane: np.ndarray, holes: np.ndarray, fill: float, spec: DecodeSpec
) -> np.ndarray:
    """Resizes a band with holes: each result is a mean of data alone, or else `fill`."""
    weights = resized_plane((~holes).astype(np.float32), spec, smooth=True)
    is_data = weights > _LEAST_WEIGHT
    if spec.presence:
        return is_data.astype(plane.dtype)
    sums = resized_plane(np.where(holes, np.float32(0), plane), spec, smooth=True)
    return rounded(np.divide(sums, weights, np.full_like(sums, fill), where=is_data), plane.dtype)


def padded(values: np.ndarray, spec: DecodeSpec, depth: int) -> np.ndarray:
    """The values in the middle of the decoded size, with the library's padding around them."""
    (height, width, _), (own_height, own_width, _) = spec.shape, values.shape
    if (own_height, own_width) == (height, width):
        return values
    assert spec.resize
    colour = rounded(np.array(spec.resize.padding[depth]), values.dtype)
    canvas = np.full(spec.shape, colour)
    top, left = (height - own_height) // 2, (width - own_width) // 2
    canvas[top : top + own_height, left : left + own_width] = values
    return canvas


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f" and values.dtype != dtype:
        values = values.round().clip(0, np.iinfo(dtype).max)  # bicubic weights overshoot
    return values.astype(dtype, copy=False)


def _resized_then_cropped(image: Image.Image, spec: DecodeSpec, filter_: int) -> Image.Image:
    assert spec.resize and spec.center_crop
    height, width = _size_before_crop(image, spec.shape[:2], spec.center_crop, spec.resize)
    kept_height, kept_width = min(height, spec.shape[0]), min(width, spec.shape[1])
    to_whole = round if spec.resize.library == "timm" else math.floor
    top, left = to_whole((height - kept_height) / 2), to_whole((width - kept_width) / 2)
    box = (left, top, left + kept_width, top + kept_height)
    if height * width <= _LONGEST_STRIP * kept_height * kept_width:
        return image.resize((width, height), filter_).crop(box)
    x, y = image.width / width, image.height / height
    right, bottom = min(image.width, box[2] * x), min(image.height, box[3] * y)
    return image.resize((kept_width, kept_height), filter_, (left * x, top * y, right, bottom))


def _size_before_crop(
    image: Image.Image, crop: tuple[int, int], share: float, resize: LibraryResize
) -> tuple[int, int]:
    # transformers states both sizes, and their ratio must give the larger one back.
    slack = 0 if resize.library == "timm" else 1e-6
    height, width = (max(1, math.floor(side / share + slack)) for side in crop)
    if resize.crop_mode == "squash":
        return height, width
    if resize.crop_mode == "center" and height == width:
        short = min(image.size)
        return int(height * image.height / short), int(width * image.width / short)
    ratio = (max if resize.crop_mode == "border" else min)(
        image.height / height, image.width / width
    )
    return max(1, round(image.height / ratio)), max(1, round(image.width / ratio))

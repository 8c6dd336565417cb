"""Resizes and crops to the decoded size, either bilinearly or as timm or transformers would."""

import math

import numpy as np
from PIL import Image

from simclr.images.spec import DEPTHS, DecodeSpec

_FILTERS = {name.lower(): value for name, value in Image.Resampling.__members__.items()}
# If the resized image would be over this many times the crop's area, only the crop is resized.
_MAX_AREA_RATIO = 64
_MIN_DATA_WEIGHT = 1e-3  # an output pixel with less weight on valid input pixels is no-data


def resize(image: Image.Image, spec: DecodeSpec, smooth: bool = False) -> Image.Image:
    """Resizes to `spec.shape`, or to less if the library pads. `smooth` forces bilinear."""
    height, width, _ = spec.shape
    if spec.resize:
        interpolation = "bilinear" if smooth else spec.resize.interpolation
        return _resize_and_crop(image, spec, _FILTERS[interpolation])
    box = None
    if spec.center_crop:
        scale = min(image.height / height, image.width / width) * spec.center_crop
        left = max(0.0, (image.width - width * scale) / 2)
        top = max(0.0, (image.height - height * scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BILINEAR, box)


def keeps_size(array: np.ndarray, spec: DecodeSpec) -> bool:
    return array.shape[:2] == spec.shape[:2] and spec.center_crop in (None, 1)


def resize_plane(plane: np.ndarray, spec: DecodeSpec, smooth: bool = False) -> np.ndarray:
    if keeps_size(plane, spec):
        return plane
    image = Image.fromarray(plane if plane.dtype == np.uint8 else np.asarray(plane, np.float32))
    return rounded(np.asarray(resize(image, spec, smooth)), plane.dtype)


def resize_masked(plane: np.ndarray, holes: np.ndarray, spec: DecodeSpec) -> np.ndarray:
    """Resizes a channel from its valid pixels only, and fills the holes with their mean."""
    blank = spec.blank[DEPTHS.index(plane.dtype.type)]
    fill = blank if holes.all() else float(plane[~holes].mean(dtype=np.float64))
    weights = resize_plane((~holes).astype(np.float32), spec, smooth=True)
    is_data = weights > _MIN_DATA_WEIGHT
    if spec.presence:
        return is_data.astype(plane.dtype)
    sums = resize_plane(np.where(holes, np.float32(0), plane), spec, smooth=True)
    return rounded(np.divide(sums, weights, np.full_like(sums, fill), where=is_data), plane.dtype)


def pad(values: np.ndarray, spec: DecodeSpec, depth: int) -> np.ndarray:
    """Centres the values in an array of `spec.shape`, filled with the library's padding colour."""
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
    """Converts to `dtype`, rounding and clipping if it is an integer type."""
    if dtype.kind != "f" and values.dtype != dtype:
        values = values.round().clip(0, np.iinfo(dtype).max)  # bicubic weights overshoot
    return values.astype(dtype, copy=False)


def _resize_and_crop(image: Image.Image, spec: DecodeSpec, filter_: int) -> Image.Image:
    assert spec.resize
    height, width = _size_before_crop(image, spec)
    kept_height, kept_width = min(height, spec.shape[0]), min(width, spec.shape[1])
    to_whole = round if spec.resize.library == "timm" else math.floor
    top, left = to_whole((height - kept_height) / 2), to_whole((width - kept_width) / 2)
    box = (left, top, left + kept_width, top + kept_height)
    if height * width <= _MAX_AREA_RATIO * kept_height * kept_width:
        return image.resize((width, height), filter_).crop(box)
    x, y = image.width / width, image.height / height
    right, bottom = min(image.width, box[2] * x), min(image.height, box[3] * y)
    return image.resize((kept_width, kept_height), filter_, (left * x, top * y, right, bottom))


def _size_before_crop(image: Image.Image, spec: DecodeSpec) -> tuple[int, int]:
    assert spec.resize and spec.center_crop
    # transformers states both sizes, so dividing by their ratio must give the larger one back.
    slack, mode = 0 if spec.resize.library == "timm" else 1e-6, spec.resize.crop_mode
    height, width = (max(1, math.floor(side / spec.center_crop + slack)) for side in spec.shape[:2])
    if mode == "squash":
        return height, width
    if mode == "center" and height == width:
        short = min(image.size)
        return int(height * image.height / short), int(width * image.width / short)
    ratio = (max if mode == "border" else min)(image.height / height, image.width / width)
    return max(1, round(image.height / ratio)), max(1, round(image.width / ratio))

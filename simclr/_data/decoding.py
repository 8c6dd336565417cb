"""The one decode function behind the cache, streaming and `Encoder.embed`."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from simclr._data.formats import BandAxis, Opened, open_image
from simclr._data.preprocessing import DEPTHS, Preprocessing


@dataclass(frozen=True)
class DecodeSpec:
    shape: tuple[int, int, int]  # height, width, bands
    background: tuple[int, int, int]
    band_axis: BandAxis
    center_crop: float | None = None  # None keeps the whole image, whatever its aspect

    @classmethod
    def of(cls, preprocessing: Preprocessing, band_axis: BandAxis) -> "DecodeSpec":
        stored, shape = preprocessing.stored_size, preprocessing.input_shape
        if stored:
            return cls((*stored, shape[2]), preprocessing.background, band_axis)
        return cls(shape, preprocessing.background, band_axis, preprocessing.center_crop)


class Decoded(NamedTuple):
    values: np.ndarray  # [H, W, C], in the image's own depth and units
    size: tuple[int, int]
    bands: int  # before any conversion
    depth: int
    low: float
    high: float
    pixels: int


def decode(raw: Any, spec: DecodeSpec) -> Decoded:
    height, width, bands = spec.shape
    opened = open_image(raw, spec.band_axis, round(max(height, width) / (spec.center_crop or 1)))
    pixels, own_bands = opened.pixels, opened.bands
    if opened.alpha is not None:
        assert isinstance(pixels, np.ndarray)
        if own_bands + 1 == bands and bands != 3:  # the caller counts the last band as data
            pixels, own_bands = np.dstack([pixels, opened.alpha]), bands
        else:
            pixels = _over_background(opened, spec.background)
    if own_bands != bands and {own_bands, bands} != {1, 3}:
        raise ValueError(f"it has {own_bands} bands where {bands} are expected")

    depth, low, high = 0, 0.0, 255.0
    if isinstance(pixels, np.ndarray) and pixels.dtype != np.uint8:
        depth = DEPTHS.index(pixels.dtype.type)
        low, high = float(pixels.min()), float(pixels.max())
    values = _resized(pixels, spec)
    if values.shape[2] > bands:
        values = _rounded(values @ np.array([[0.299], [0.587], [0.114]]), values.dtype)
    elif values.shape[2] < bands:
        values = values.repeat(bands, axis=2)
    return Decoded(values, opened.size, own_bands, depth, low, high, _pixel_digest(opened))


def _pixel_digest(opened: Opened) -> int:
    array = np.atleast_3d(np.asarray(opened.pixels))
    array = array if opened.alpha is None else np.dstack([array, opened.alpha])
    digest = hashlib.sha1(repr(array.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(array).data)
    return int.from_bytes(digest.digest()[:8], "little")


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else values.round()).astype(dtype)


def _over_background(opened: Opened, background: tuple[int, int, int]) -> np.ndarray:
    pixels = np.asarray(opened.pixels)
    assert opened.alpha is not None
    full = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    opacity = opened.alpha / np.float32(full)
    behind = np.array(background, np.float32) * (full / 255)
    return _rounded(pixels * opacity + behind * (1 - opacity), pixels.dtype)


def _resized(pixels: Image.Image | np.ndarray, spec: DecodeSpec) -> np.ndarray:
    if isinstance(pixels, Image.Image):
        return np.atleast_3d(np.asarray(_resized_plane(pixels, spec)))
    if pixels.shape[:2] == spec.shape[:2] and spec.center_crop in (None, 1):
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return _resized(Image.fromarray(pixels), spec)
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    resized = [np.asarray(_resized_plane(Image.fromarray(plane), spec)) for plane in planes]
    return _rounded(np.dstack(resized), pixels.dtype)


def _resized_plane(image: Image.Image, spec: DecodeSpec) -> Image.Image:
    height, width, _ = spec.shape
    box = None
    if spec.center_crop:
        scale = min(image.height / height, image.width / width) * spec.center_crop
        left = max(0.0, (image.width - width * scale) / 2)
        top = max(0.0, (image.height - height * scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BILINEAR, box)

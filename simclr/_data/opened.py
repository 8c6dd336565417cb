"""An image as any format hands it over, and the limits on its size."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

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

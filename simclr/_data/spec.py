"""All that decides which pixels an image is decoded to."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simclr._data.opened import BandAxis
from simclr._data.preprocessing import (
    CropMode,
    Interpolation,
    Library,
    NoData,
    Preprocessing,
    cache_name,
)


class LibraryResize(NamedTuple):
    library: Library
    crop_mode: CropMode
    interpolation: Interpolation
    padding: tuple[tuple[float, ...], ...]  # for each depth, the value of each band


@dataclass(frozen=True)
class DecodeSpec:
    shape: tuple[int, int, int]  # height, width, bands
    background: tuple[int, int, int]
    band_axis: BandAxis
    center_crop: float | None = None  # None keeps the whole image, whatever its aspect
    nodata: NoData = "auto"
    blank: tuple[float, ...] = (0.0, 0.0, 0.0)  # for each depth, what fills a band with no data
    resize: LibraryResize | None = None
    presence: bool = False  # give 1 where there is data and 0 where it is filled, not the pixels
    digest_pixels: bool = True  # a fifth of the time that a JPEG takes
    bands: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return cache_name(self)

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> "DecodeSpec":
        stored, shape = preprocessing.stored_size, preprocessing.input_shape
        bounds = preprocessing.bounds(np.arange(3))
        return cls(
            (*stored, shape[2]) if stored else shape,
            preprocessing.background,
            preprocessing.band_axis,
            None if stored else preprocessing.center_crop,
            preprocessing.nodata,
            # Measured ranges hold 0, so measuring them does not change this.
            tuple(float(min(max(0.0, low), high)) for low, high in bounds),
            None if stored else _library_resize(preprocessing, bounds),
            bands=preprocessing.bands,
        )


def _library_resize(preprocessing: Preprocessing, bounds: np.ndarray) -> LibraryResize | None:
    if not preprocessing.resize_like:
        return None
    mode = preprocessing.crop_mode
    colour = [mean if mode == "border" else 0.0 for mean in preprocessing.mean]
    padding = tuple(tuple(low + x * (high - low) for x in colour) for low, high in bounds.tolist())
    return LibraryResize(preprocessing.resize_like, mode, preprocessing.interpolation, padding)

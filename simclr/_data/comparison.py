"""Decides from their pixels whether two images are one picture, or only look alike.

One is turned, toned and blurred to fit the other. What is left must be no more than the noise of
saving a copy. Images are float32 [S, S, 3], in the levels of an 8-bit picture.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import laplace, maximum_filter, minimum_filter, uniform_filter

from simclr._data.signatures import LUMA

_LUMA = np.array(LUMA, np.float32)
_QUANTILES = 33
_CLIPPED = 250
_LEAST_CONTRAST, _LEAST_GRAIN = 10, 0.3  # rounding and JPEG alone reach these


class Differences(NamedTuple):
    """How two images differ once one is fitted to the other. Each is 0 for equal images."""

    shading: float  # over wide areas, as between two solar cells or two frames of a video
    spot: float  # in one place more than elsewhere, as a defect does
    grain: float  # in fine detail, as the sensor's noise of two exposures does
    colour: float


_LIMITS = Differences(shading=0.022, spot=4.5, grain=0.55, colour=4.2)


def is_same_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one is a resized, saved again, flipped, turned or brightened copy of the other."""
    first = _turned_like(first, second)
    # Clipping and blurring cannot be undone, and either image may be the original.
    ways = (_differences(first, second), _differences(second, first))
    return any(all(np.less(found, _LIMITS)) for found in ways)


def _turned_like(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    def turns(pixels: np.ndarray) -> list[np.ndarray]:
        return [np.rot90(side, quarter) for side in (pixels, pixels[::-1]) for quarter in range(4)]

    own, wanted = (_detail(each @ _LUMA) for each in (image, other))
    return turns(image)[np.argmax([(turn * wanted).sum() for turn in turns(own)])]


def _differences(original: np.ndarray, copy: np.ndarray) -> Differences:
    toned = _toned_like(original, copy)
    grey, wanted = toned @ _LUMA, copy @ _LUMA
    fitted = _fitted_to(grey, wanted)
    residual = uniform_filter(wanted - fitted, 3)
    # Errors are larger at edges, and where highlights were cut off before they were averaged.
    contrast = _LEAST_CONTRAST + np.minimum(_contrast(grey), _contrast(wanted))
    is_clipped = maximum_filter(np.maximum(original, copy).max(axis=2) >= _CLIPPED, 3)
    usual = 1 + contrast * np.quantile(np.abs(residual) / contrast, 0.9)
    tint = uniform_filter(toned - copy - (grey - wanted)[:, :, None], (7, 7, 1))
    return Differences(
        float(np.mean(np.abs(uniform_filter(residual, 5)) / contrast)),
        float(np.max(np.abs(residual) / usual * ~is_clipped)),
        1 - float(np.quantile(_local_correlation(_detail(fitted), _detail(wanted)), 0.25)),
        float(np.sqrt(np.mean(tint**2))),
    )


def _toned_like(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Histogram matching, with one curve for all colours so that a hue cannot change."""
    places = np.linspace(0, image.size - 1, _QUANTILES).astype(int)
    own, wanted = (np.sort(each, axis=None)[places] for each in (image, other))
    return np.interp(image, own + 1e-3 * np.arange(_QUANTILES), wanted).astype(np.float32)


def _fitted_to(grey: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The best fit by a smooth change of tone, and by blurring or sharpening."""
    tone, edges = (grey - grey.mean()) / (grey.std() + 1e-3), laplace(grey)
    terms = [np.ones_like(tone), tone, tone * tone, tone * tone * tone, edges, laplace(edges)]
    design = np.reshape(terms, (len(terms), -1)).astype(np.float64)
    weights = np.linalg.lstsq(design @ design.T, design @ wanted.ravel(), rcond=None)[0]
    return (weights @ design).reshape(grey.shape).astype(np.float32)


def _detail(grey: np.ndarray) -> np.ndarray:
    return grey - uniform_filter(grey, 3)


def _contrast(grey: np.ndarray) -> np.ndarray:
    return maximum_filter(grey, 5) - minimum_filter(grey, 5)


def _local_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Around each pixel. It is 1 where neither image has any detail."""
    products = (first * second, first * first, second * second)
    both, own, other = (uniform_filter(each, 5) + _LEAST_GRAIN for each in products)
    return both / np.sqrt(own * other)

"""Compares the pixels of two images to tell a near-copy from a different image that looks alike.

One image is rotated, tone-mapped and blurred to match the other. For a copy, the residual is no
more than compression noise. Images are float32 [S, S, 3], with values from 0 to 255.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import laplace, maximum_filter, minimum_filter, uniform_filter

from simclr.images.spec import LUMA

_LUMA = np.array(LUMA, np.float32)
_GAMMAS = np.geomspace(0.5, 2, 21, dtype=np.float32)
_NOISE_FLOOR = 0.3  # the local variance that rounding and JPEG compression alone cause
_NEAR_MISS = 3  # a pair within this multiple of the limits is also fitted the other way round
_TINY = 16  # below this side there is little evidence, so the limits shrink with the side


class Differences(NamedTuple):
    """How two images differ once one is fitted to the other. Each is 0 for equal images."""

    shading: float  # over wide areas, as between two solar cells or two frames of a video
    spot: float  # in one place more than elsewhere, as with a defect
    grain: float  # in fine detail, as with the sensor noise of two exposures
    colour: float
    total: float


# Chosen to separate the planted copies from the look-alikes in `benchmarks.near_copies`.
_LIMITS = Differences(shading=0.0122, spot=4.5, grain=0.55, colour=4.2, total=4)


def is_same_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one is a resized, re-encoded, flipped, rotated or brightened copy of the other."""
    darker, brighter = sorted((_match_orientation(first, second), second), key=lambda x: x.mean())
    limits = np.multiply(_LIMITS, min(1, len(first) / _TINY))
    excess = np.max(_differences(darker, brighter) / limits)
    # Clipping and blurring cannot be undone, so a near miss may fit the other way round.
    if 1 <= excess < _NEAR_MISS:
        excess = np.max(_differences(brighter, darker) / limits)
    return bool(excess < 1)


def _match_orientation(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the flip or rotation of `image` that correlates best with `other`."""

    def turns(pixels: np.ndarray) -> list[np.ndarray]:
        return [np.rot90(side, quarter) for side in (pixels, pixels[::-1]) for quarter in range(4)]

    own, wanted = (_detail(each @ _LUMA) for each in (image, other))
    return turns(image)[np.argmax([(turn * wanted).sum() for turn in turns(own)])]


def _differences(original: np.ndarray, copy: np.ndarray) -> Differences:
    unclipped = _match_tone(original, copy)
    toned = unclipped.clip(0, 255)
    grey, wanted = toned @ _LUMA, copy @ _LUMA
    edges, tone = laplace(grey), grey / 255 - 0.5
    fitted = _best_fit(wanted, [grey, edges, laplace(edges)])  # blurs or sharpens
    residual = uniform_filter(wanted - fitted, 3)
    # A cubic tone curve could also hide a defect, so only the shading measure uses it.
    shading = residual - _best_fit(residual, [tone, tone * tone, tone * tone * tone])
    # Errors are larger at edges, and where highlights were clipped before resizing.
    clipped = maximum_filter((unclipped - toned) @ _LUMA, 5)
    contrasts = np.array([_contrast(grey), _contrast(wanted)]) + 4 * clipped
    common = 10 + contrasts.min(axis=0)  # a defect has contrast in just one of them
    usual = 1 + clipped + common * max(np.quantile(np.abs(residual) / common, 0.9), 0.01)
    chroma = toned - grey[:, :, None]
    tint = uniform_filter(chroma - copy + wanted[:, :, None], (7, 7, 1))
    fine_chroma = chroma - uniform_filter(chroma, (3, 3, 1))  # JPEG preserves this poorly
    return Differences(
        shading=float(np.mean(np.abs(uniform_filter(shading, 5)) / (25 + contrasts.mean(axis=0)))),
        spot=float(np.max(np.abs(residual) / usual)),
        grain=1 - float(np.quantile(_local_correlation(_detail(fitted), _detail(wanted)), 0.25)),
        colour=_rms(tint) / (1 + _rms(fine_chroma) / 8),
        total=_rms(residual),
    )


def _match_tone(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Fits `image` to `other` with one gamma, gain and offset for all channels, keeping hues."""
    own, wanted = (uniform_filter(each, (3, 3, 1))[1::3, 1::3].ravel() for each in (image, other))
    is_intact = (wanted > 3) & (wanted < 245)
    if is_intact.sum() < 16:
        return image
    curves, wanted = (own[is_intact].clip(0) / 255) ** _GAMMAS[:, None], wanted[is_intact]
    means = curves.mean(axis=1)
    curves -= means[:, None]
    covariances = curves @ (wanted - wanted.mean())
    gains = covariances.clip(0) / (np.square(curves).sum(axis=1) + 1e-9)
    best = np.argmax(gains * covariances)
    return gains[best] * ((image.clip(0) / 255) ** _GAMMAS[best] - means[best]) + wanted.mean()


def _best_fit(wanted: np.ndarray, terms: list[np.ndarray]) -> np.ndarray:
    """The least-squares fit of `wanted` by a constant and the given terms."""
    design = np.array([np.ones_like(wanted), *terms], float).reshape(len(terms) + 1, -1)
    weights = np.linalg.lstsq(design @ design.T, design @ wanted.ravel(), rcond=None)[0]
    return (weights @ design).reshape(wanted.shape).astype(np.float32)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _detail(grey: np.ndarray) -> np.ndarray:
    return grey - uniform_filter(grey, 3)


def _contrast(grey: np.ndarray) -> np.ndarray:
    return maximum_filter(grey, 5) - minimum_filter(grey, 5)


def _local_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation in a window around each pixel. It is 1 where both images are flat."""
    products = (first * second, first * first, second * second)
    both, own, other = (uniform_filter(each, 5) + _NOISE_FLOOR for each in products)
    return both / np.sqrt(own * other)

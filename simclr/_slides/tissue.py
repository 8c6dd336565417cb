"""Tells tissue from glass, by the colour that glass has on the slide in hand."""

import numpy as np

_USUAL_GLASS = (245, 245, 245)
_DARKEST_GLASS, _STRONGEST_TINT = 170, 14
_BLACK = 20  # some scanners fill what they pass over with black, and others with pure white
_STAINED = 14  # darker than glass by this much in any colour, as even pale tissue is
_TRACE = 4  # what a little of it leaves in a thumbnail


def glass_colour(thumbnail: np.ndarray) -> np.ndarray:
    """That of the brighter among the pixels that are bright and nearly grey."""
    pixels = thumbnail[::4, ::4].reshape(-1, 3)
    low, high = pixels.min(axis=1), pixels.max(axis=1)
    clear = pixels[(low >= _DARKEST_GLASS) & (high - low <= _STRONGEST_TINT) & (low < 254)]
    if len(clear) < 0.01 * len(pixels):
        return np.array(_USUAL_GLASS)
    return np.percentile(clear, 75, axis=0).astype(int)


def may_hold_tissue(thumbnail: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """For each pixel. It errs towards yes: the tile itself decides."""
    return _is_darker(thumbnail, glass - _TRACE)


def cover(tile: np.ndarray, glass: np.ndarray) -> float:
    step = max(1, len(tile) // 56)
    return float(_is_darker(tile[::step, ::step], glass - _STAINED).mean())


def _is_darker(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(pixels, 2, 0)
    most_red, most_green, most_blue = colour.tolist()
    is_lit = (red > _BLACK) | (green > _BLACK) | (blue > _BLACK)
    return is_lit & ((red < most_red) | (green < most_green) | (blue < most_blue))

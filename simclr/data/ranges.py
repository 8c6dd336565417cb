"""Measures and checks the value ranges of 16-bit and float images, and the scale of slide tiles.

A range is measured only when a model is fitted, and is saved with it. Later images that do not
suit the range are rejected, so an image's features never depend on the other images.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from simclr.io.console import Note, Notes
from simclr.io.errors import UserError
from simclr.preprocessing import RANGES, SEEN, Preprocessing

# Images this many times too bright or too dark are rejected. Clouds and shadows change the
# brightness by less, and a mistaken bit depth (12 for 16) by more.
_MAX_RATIO = 8
_MIN_DARK_IMAGES = 8  # fewer dark images than this may just be blank frames
_SCALE_TOLERANCE = 1.15  # tiling itself may miss the requested scale by 5% either way


def fit_value_ranges(
    preprocessing: Preprocessing, facts: np.ndarray, *, from_scratch: bool = False
) -> tuple[Preprocessing, list[Note]]:
    """Measures the value range of each depth whose range is still undecided.

    It also records the images' typical values, against which later images are checked.

    Returns:
        The updated preprocessing, and a note for each range of a pretrained encoder that changed.
    """
    notes = Notes()
    _check_units(facts, preprocessing)
    for depth, key in RANGES.items():
        is_open, is_stated = preprocessing.is_open(depth), getattr(preprocessing, SEEN[depth]) == ()
        if not len(found := _of_depth(facts, depth)) or not (is_open or is_stated):
            continue
        if is_open and len(unstated := found[found["white"] == 0]):
            _refuse_marker(_likely_nodata(unstated), f"state the range as dataset.{key}=LOW,HIGH")
            measure = _full_range if from_scratch else _photo_range
            black, white = _byte_range(unstated) or measure(unstated)
            # The default range is kept if it is close enough. Selected bands must be closer.
            ratio = white / getattr(preprocessing, key)[1]
            if from_scratch or black or not (0.5 if preprocessing.bands else 0.25) < ratio <= 2:
                preprocessing = _with(preprocessing, key, (black, white))
                if not from_scratch:
                    check_zero_borders(unstated)
                    notes.add(
                        f"the encoder gets {black:g} as black and {white:g} as white, to suit these"
                        f" images. dataset.{key}={black:g},{white:g} gives others the same range"
                    )
        preprocessing = _with(preprocessing, SEEN[depth], _typical_values(found, preprocessing))
    return preprocessing, notes


def trained_on(preprocessing: Preprocessing, facts: np.ndarray) -> Preprocessing:
    """Records the training images' typical values and scale, to check later images against."""
    uint16, floats = (_typical_values(_of_depth(facts, depth), preprocessing) for depth in RANGES)
    return with_tile_scale(replace(preprocessing, uint16_seen=uint16, float_seen=floats), facts)


def _with(preprocessing: Preprocessing, key: str, value: Any) -> Preprocessing:
    return replace(preprocessing, **{key: value})


def with_tile_scale(preprocessing: Preprocessing, facts: np.ndarray) -> Preprocessing:
    """Records the scale and size of the median slide tile, or None if there are no tiles."""
    if not len(tiles := facts[facts["microns"] > 0]):
        return replace(preprocessing, microns=None, tile_size=None)
    middle = tiles[np.argsort(_sides(tiles))[len(tiles) // 2]]
    microns = float(f"{middle['microns']:.4g}")
    return replace(preprocessing, microns=microns, tile_size=int(middle["size"][1]))


def check_images(facts: np.ndarray, preprocessing: Preprocessing) -> None:
    """Raises a UserError if the images' values or scale do not suit the encoder."""
    _check_units(facts, preprocessing)
    for depth in RANGES:
        if len(found := _of_depth(facts, depth)):
            _check_range(found, preprocessing, depth)
    if preprocessing.check_scale and len(tiles := facts[facts["microns"] > 0]):
        _check_scale(tiles, preprocessing)


def check_zero_borders(facts: np.ndarray) -> None:
    """Rejects zero borders that would dominate the range, as around temperatures in kelvin."""
    darkest, _, brightest = facts["percentiles"].T
    is_far = (darkest > 0.75 * brightest) & (darkest < brightest)
    if (bordered := facts["has_zero_border"] & (brightest != 0)).any() and is_far[bordered].all():
        raise UserError(
            "these images have borders of 0, far from their other values. If 0 means no data, set "
            "dataset.nodata=0. If it is data, set dataset.nodata=none."
        )


def _of_depth(facts: np.ndarray, depth: int) -> np.ndarray:
    """The facts of the images of one depth, without those that hold only no-data and zeros."""
    return facts[(facts["depth"] == depth) & facts["percentiles"].any(axis=1)]


def _byte_range(facts: np.ndarray) -> tuple[float, float] | None:
    """The range of 8-bit images that were converted to floats, so that they match their files."""
    is_photo = (facts["depth"] == 2) & np.isin(facts["bands"], (1, 3)) & (facts["low"] >= 0)
    for white in (1.0, 255.0):
        levels = facts["percentiles"] * (255 / white)
        is_whole = np.allclose(levels, levels.round(), rtol=1e-6, atol=0)
        if is_photo.all() and is_whole and facts["high"].max() <= white:
            return 0.0, white
    return None


def _full_range(facts: np.ndarray) -> tuple[float, float]:
    """The range that clips nothing but hot pixels."""
    low, high = min(0.0, float(facts["low"].min())), float(facts["high"].max())
    if low < 0 or 0 < high < 0.25:
        return low, max(high, 0.0)
    if high < 2 and facts["depth"][0] == 2:
        return 0.0, max(1.0, high)
    # The fewest bits that hold the data, so 12-bit data in 16-bit files spans 0 to 4095.
    return 0.0, float(2 ** max(1, math.ceil(high)).bit_length() - 1)


def _photo_range(facts: np.ndarray) -> tuple[float, float]:
    """The range that makes the images about as bright as photos, ignoring glints and clouds.

    Its ends are rounded to powers of two, so that samples from one sensor get the same range.
    """
    darkest, middle, brightest = facts["percentiles"].T.astype(float)
    low, high = float(np.quantile(darkest, 0.1)), float(np.quantile(brightest, 0.9))
    if 0 < high - low < high / _MAX_RATIO:  # such as temperatures in kelvin
        step = _next_power_of_two(high - low) / 4
        return math.floor(low / step) * step, math.ceil(high / step) * step
    black = 0.0 - _next_power_of_two(-low) if np.quantile(middle, 0.25) < 0 else 0.0
    white = _next_power_of_two(high)
    is_integer = facts["depth"][0] == 1 or white >= 256  # or 8-bit values stored as floats
    return black, white - 1 if is_integer and white > 1 else white


def _next_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


def _in_unit_range(facts: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Each image's 1st and 99th percentile, [2, N], with black at 0 and white at 1."""
    low, high = preprocessing.bounds(facts).T
    return (facts["percentiles"].T[::2] - low) / (high - low)


def _typical_values(facts: np.ndarray, preprocessing: Preprocessing) -> tuple[float, ...] | None:
    if not len(facts):
        return None
    return tuple(float(f"{x:.3g}") for x in np.median(_in_unit_range(facts, preprocessing), axis=1))


def _check_range(facts: np.ndarray, preprocessing: Preprocessing, depth: int) -> None:
    key, seen = RANGES[depth], getattr(preprocessing, SEEN[depth])
    low, high = getattr(preprocessing, key)
    if (marker := _likely_nodata(facts)) and (marker < min(0, low) or marker > max(2**16, high)):
        _refuse_marker(marker, f"widen dataset.{key} to hold it")
    is_open = preprocessing.is_open(depth)
    if not (seen or is_open):  # the user has set the range
        return
    usual_dark, usual_bright = seen or (0, 1)
    dark, bright = _in_unit_range(facts, preprocessing)
    is_wrong = (
        np.median(bright) > (2 if is_open else _MAX_RATIO * max(1, usual_bright))
        or np.median(dark) < _MAX_RATIO * min(0, usual_dark) - 0.5
        or (len(facts) >= _MIN_DARK_IMAGES and np.quantile(bright, 0.9) < usual_bright / _MAX_RATIO)
        or (is_open and depth == 1 and np.mean(_may_have_fewer_bits(facts)) > 0.1)
    )
    if is_wrong:
        least, _, most = np.median(facts["percentiles"], axis=0)
        black, white = _photo_range(facts)
        raise UserError(
            f"these {'16-bit' if depth == 1 else 'float'} images hold values from about {least:g} "
            f"to {most:g}, but the encoder takes {low:g} as black and {high:g} as white. State "
            f"their black and white, as in dataset.{key}={black:g},{white:g} (in Python, load the "
            f"model with {key}=({black:g}, {white:g})). If they are meant to look so, state "
            f"{low:g},{high:g}."
        )


def _may_have_fewer_bits(facts: np.ndarray) -> np.ndarray:
    """Whether each 16-bit image could be data of 14 bits or fewer, rather than just dark."""
    bright = facts["percentiles"][:, 2]
    has_highlights = (bright >= 2**12) & (facts["high"] >= 2**14)
    was_bytes = (facts["percentiles"] % 257 == 0).all(axis=1)  # 8-bit values scaled to 16 bits
    return (bright < 2**14) & ~(has_highlights | was_bytes | (facts["white"] > 0))


def _check_units(facts: np.ndarray, preprocessing: Preprocessing) -> None:
    """Rejects a mix of physical units and raw counts, which would get unrelated ranges."""
    has_counts = preprocessing.uint16_seen or (facts["depth"] == 1).any()
    if has_counts and preprocessing.is_open(2) and facts["is_rescaled"].any():
        raise UserError(
            "some files state a scale and an offset, but other images, here or in the encoder's "
            "training, are raw 16-bit values. Give both one meaning, as in "
            "dataset.uint16_range=0,10000 dataset.float_range=0,1."
        )


def _likely_nodata(facts: np.ndarray) -> float | None:
    """An undeclared no-data marker in some images that is far from the values of all others."""
    suspected = facts["likely_nodata"] != 0
    if not suspected.any():
        return None
    marker = max(facts["likely_nodata"].tolist(), key=abs)
    others = facts[~suspected]
    nearest = others["low"].min(initial=0) if marker < 0 else others["high"].max(initial=0)
    return marker if abs(nearest) < abs(marker) / 2 else None


def _refuse_marker(marker: float | None, remedy: str) -> None:
    if marker:
        raise UserError(
            f"these images hold {marker:g}, far from their other values. If it means no data, set "
            f"dataset.nodata={marker:g}. If it is data, {remedy}."
        )


def _sides(tiles: np.ndarray) -> np.ndarray:
    """Each tile's side in microns. These must agree, because all are resized to one input size."""
    return tiles["microns"] * tiles["size"][:, 1]


def _check_scale(tiles: np.ndarray, preprocessing: Preprocessing) -> None:
    sides = _sides(tiles)
    finest, coarsest = (
        f"{tile['size'][1]} px at {tile['microns']:.3g} microns a pixel"
        for tile in tiles[[sides.argmin(), sides.argmax()]]
    )
    otherwise = "To use them as they are, set dataset.check_scale=false."
    if sides.max() > _SCALE_TOLERANCE * sides.min():
        raise UserError(
            f"these tiles mix scales, from {finest} to {coarsest}. Cut all slides with the same "
            f"microns and tile_size. {otherwise}"
        )
    microns, size = preprocessing.microns, preprocessing.tile_size
    ratio = np.median(sides) / (microns * size) if microns and size else 1
    if not 1 / _SCALE_TOLERANCE < ratio < _SCALE_TOLERANCE:
        raise UserError(
            f"these tiles have {finest}, which is not the scale that the model has learnt. Cut the "
            f"slides with microns={microns:g} tile_size={size}. {otherwise}"
        )

"""Measures what `auto` settings need to know of the images."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from simclr._data.formats import open_image, raw_image
from simclr._data.opened import BandAxis, TooLargeError
from simclr._data.preprocessing import NoData
from simclr._data.sources.catalog import Catalog
from simclr._errors import UserError

_SAMPLE = 48


class Typical(NamedTuple):
    size: tuple[int, int]
    bands: int
    nodata: NoData  # the tag that all files share, or else `auto`


def typical_image(catalog: Catalog, band_axis: BandAxis) -> Typical:
    count = len(catalog.names)
    if catalog.sequential:
        count = min(count, 20 * _SAMPLE)
    sizes, bands, tags = [], Counter[int](), set[NoData]()
    for row in np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int)).tolist():
        try:
            with open_image(raw_image(catalog.reader, row), band_axis, at_least=1) as opened:
                sizes.append(opened.size)
                bands[opened.bands] += 1
                tags.add(_as_setting(opened.nodata))
            del opened  # or two images would be in memory at once
        except TooLargeError as error:
            raise UserError(f"{catalog.names[row]}: {error}") from error
        except Exception:  # the full pass names these
            continue
    height, width = np.median(sizes or [(32, 32)], axis=0).round().astype(int).tolist()
    common = bands.most_common(1)[0][0] if bands else 3
    nodata = tags.pop() if len(tags) == 1 else "auto"
    return Typical((height, width), 3 if common == 1 and bands[3] else common, nodata)


def _as_setting(tag: float | None) -> NoData:
    if tag is None or math.isinf(tag):
        return "auto"
    return "nan" if math.isnan(tag) else tag


def stored_size_for(typical: Typical, input_size: tuple[int, int]) -> tuple[int, int]:
    """Somewhat more than the input, so that small crops keep detail; never more than there is."""
    side = max(input_size)
    wanted = min(1.5 * side, side + 32)
    scale = min(1.0, wanted / min(typical.size), 2 * wanted / max(typical.size))
    return max(1, round(typical.size[0] * scale)), max(1, round(typical.size[1] * scale))


def likely_nodata(facts: np.ndarray) -> float | None:
    """A usual marker of no data that these images hold, and that no other value comes near."""
    suspected = facts["likely_nodata"] != 0
    if not suspected.any():
        return None
    marker = max(facts["likely_nodata"].tolist(), key=abs)
    others = facts[~suspected & (facts["bands"] > 0)]
    nearest = others["low"].min(initial=0) if marker < 0 else others["high"].max(initial=0)
    return marker if abs(nearest) < abs(marker) / 2 else None


def value_range(facts: np.ndarray, depth: int) -> tuple[float, float] | None:
    """One scale for all images of a depth, wide enough to clip none; None if there are none."""
    found = facts[
        (facts["depth"] == depth) & (facts["bands"] > 0) & (facts["low"] <= facts["high"])
    ]
    if not len(found):
        return None
    low, high = min(0.0, float(found["low"].min())), float(found["high"].max())
    if low < 0 or 0 < high < 0.25:
        return low, max(high, 0.0)
    if high < 2 and depth == 2:
        return 0.0, max(1.0, high)
    # The fewest bits that hold the data, so 12-bit data in 16-bit files spans 0 to 4095.
    return 0.0, float(2 ** max(1, math.ceil(high)).bit_length() - 1)

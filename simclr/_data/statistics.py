"""Statistics of images: typical size, value range, exposure, and each band's mean and deviation."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from simclr._data.decoding import open_image, raw_image
from simclr._data.image_set import ImageSet, in_batches, sample
from simclr._data.preprocessing import DecodeSpec, NoData, Pixels, Preprocessing
from simclr._data.raw_image import BandAxis, TooLargeError
from simclr._data.sources.catalog import Catalog
from simclr._data.views.pipeline import center_view
from simclr._data.workers import chunk_rows, decode_chunks, workers_for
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


_EXPOSURE_SAMPLE, _SIDE = 48, 64


def photo_ranges(catalog: Catalog, preprocessing: Preprocessing) -> dict[int, tuple[float, float]]:
    """By depth. It passes over glints and clouds, whose values would leave all else dark.

    The ends are powers of two, so that most samples of one sensor's images get the same.
    """
    count = (
        min(catalog.own_count, 20 * _EXPOSURE_SAMPLE) if catalog.sequential else catalog.own_count
    )
    rows = np.unique(np.linspace(0, count - 1, _EXPOSURE_SAMPLE).astype(int))
    shape = (_SIDE, _SIDE, preprocessing.input_shape[2])
    spec = DecodeSpec.of(replace(preprocessing, input_shape=shape, stored_size=shape[:2]))
    (chunk,) = decode_chunks(catalog.reader, spec, [rows], 0, shared=False)
    ranges = {}
    for depth in set(chunk.facts["depth"].tolist()) - {0}:
        values = chunk.values[chunk.facts["depth"] == depth].reshape(-1, math.prod(shape))
        darkest, middle, brightest = np.quantile(values, (0.01, 0.5, 0.99), axis=1)
        low = _rounded_up(-np.quantile(darkest, 0.1)) if np.quantile(middle, 0.25) < 0 else 0.0
        high = _rounded_up(np.quantile(brightest, 0.9))
        if low or high:
            ranges[depth] = (0.0 - low, high - 1 if depth == 1 and high > 1 else high)
    return ranges


def _rounded_up(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


_VALUES = 2**23


def band_statistics(
    images: ImageSet, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    store, preprocessing = images.store, images.preprocessing
    chosen = sample(rows, max(64, _VALUES // int(np.prod(store.spec.shape))))
    batches = in_batches(chosen, min(64, chunk_rows(store.spec)))
    # The store keeps filled pixels, so only decoding again shows where the holes were.
    holed = [batch for batch in batches if store.facts["has_holes"][batch].any()]
    spec = replace(store.spec, presence=True)
    workers = workers_for(sum(map(len, holed)), store.workers)
    sums = torch.zeros(3, preprocessing.input_shape[2], dtype=torch.float64)
    with closing(decode_chunks(store.catalog.reader, spec, holed, workers, shared=False)) as masks:
        for batch, pixels in images.batches(batches):
            views = center_view(pixels, preprocessing).double()
            weights = torch.ones_like(views)
            if store.facts["has_holes"][batch].any():
                unit = torch.tensor([0.0, 1.0]).expand(len(batch), 2)
                presence = Pixels(torch.from_numpy(next(masks).values), unit, pixels.sizes)
                weights *= center_view(presence, preprocessing) > 0.99
            sums += torch.stack([(weights * views**n).sum(dim=(0, 2, 3)) for n in range(3)])
    mean, square = sums[1:] / sums[0].clamp(min=1)
    std = (square - mean**2).clamp(min=0).sqrt()
    std[std < 1e-6] = 1  # a constant band stays constant
    return tuple(float(f"{x:.5g}") for x in mean), tuple(float(f"{x:.5g}") for x in std)

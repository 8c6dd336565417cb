"""Measures the typical size of a source's images, and the statistics of each channel."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from simclr.augment.views import center_view
from simclr.data.image_set import ImageSet, in_batches, sample
from simclr.data.workers import chunk_rows, decode_chunks, read_undecoded, workers_for
from simclr.images.decoding import open_image
from simclr.images.raw_image import TooLargeError
from simclr.images.spec import BandAxis, NoData
from simclr.io.errors import UserError
from simclr.manifest import Manifest
from simclr.preprocessing import Pixels, Preprocessing

_SAMPLE_SIZE = 48


class Typical(NamedTuple):
    """The size, channel count and no-data value of a source's typical image."""

    size: tuple[int, int]
    bands: int
    nodata: NoData  # the no-data tag if all files have the same, and otherwise `auto`


def typical_image(manifest: Manifest, band_axis: BandAxis) -> Typical:
    """Finds the median size and the most common channel count in a sample."""
    sizes, bands, tags = [], Counter[int](), set[NoData]()
    for row in _sampled_rows(manifest, len(manifest.names)).tolist():
        try:
            with open_image(read_undecoded(manifest.reader, row), band_axis, at_least=1) as opened:
                sizes.append(opened.size)
                bands[opened.bands] += 1
                tags.add(_as_setting(opened.nodata))
            del opened  # avoids holding two large images at once
        except TooLargeError as error:
            raise UserError(f"{manifest.names[row]}: {error}") from error
        except Exception:  # unreadable images are reported when all are decoded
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
    """Chooses the size to decode to: larger than the input if possible, so crops keep detail."""
    side = max(input_size)
    wanted = min(1.5 * side, side + 32)
    scale = min(1.0, wanted / min(typical.size), 2 * wanted / max(typical.size))
    return max(1, round(typical.size[0] * scale)), max(1, round(typical.size[1] * scale))


def sample_facts(manifest: Manifest, preprocessing: Preprocessing) -> np.ndarray:
    """Decodes a sample of the source's own images, and returns their facts."""
    shape = (1, 1, preprocessing.input_shape[2])
    spec = replace(preprocessing, input_shape=shape, stored_size=shape[:2]).decode_spec()
    rows = _sampled_rows(manifest, manifest.own_count)
    (chunk,) = decode_chunks(manifest.reader, spec, [rows], 0, shared=False)
    return chunk.facts


def _sampled_rows(manifest: Manifest, count: int) -> np.ndarray:
    count = min(count, 20 * _SAMPLE_SIZE) if manifest.reader.sequential else count
    return np.unique(np.linspace(0, count - 1, _SAMPLE_SIZE).astype(int))


_STATISTICS_VALUES = 2**23  # about this many pixel values are sampled for the mean and deviation


def band_statistics(
    images: ImageSet, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and standard deviation, ignoring no-data and zero borders."""
    store, preprocessing = images.store, images.preprocessing
    chosen = sample(rows, max(64, _STATISTICS_VALUES // int(np.prod(store.spec.shape))))
    batches = in_batches(chosen, min(64, chunk_rows(store.spec)))
    # The store keeps filled pixels, so only decoding again shows where the holes were.
    has_holes = store.facts["has_holes"] | store.facts["has_zero_border"]
    holed = [batch for batch in batches if has_holes[batch].any()]
    spec = replace(store.spec, presence=True)
    workers = workers_for(sum(map(len, holed)), store.workers)
    sums = torch.zeros(3, preprocessing.input_shape[2], dtype=torch.float64)
    with closing(decode_chunks(store.manifest.reader, spec, holed, workers, shared=False)) as masks:
        for batch, pixels in images.batches(batches):
            views = center_view(pixels, preprocessing).double()
            weights = torch.ones_like(views)
            if has_holes[batch].any():
                unit = torch.tensor([0.0, 1.0]).expand(len(batch), 2)
                presence = Pixels(torch.from_numpy(next(masks).values), unit, pixels.sizes)
                weights *= center_view(presence, preprocessing) > 0.99
            sums += torch.stack([(weights * views**n).sum(dim=(0, 2, 3)) for n in range(3)])
    mean, square = sums[1:] / sums[0].clamp(min=1)
    std = (square - mean**2).clamp(min=0).sqrt()
    std[std < 1e-6] = 1  # a constant channel stays constant
    return tuple(float(f"{x:.5g}") for x in mean), tuple(float(f"{x:.5g}") for x in std)

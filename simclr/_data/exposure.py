"""The scale at which deep bands look like the photos that an RGB encoder has learnt from."""

import math
from dataclasses import replace

import numpy as np

from simclr._data.preprocessing import Preprocessing
from simclr._data.sources.catalog import Catalog
from simclr._data.spec import DecodeSpec
from simclr._data.workers import decode_chunks

_SAMPLE, _SIDE = 48, 64


def photo_ranges(catalog: Catalog, preprocessing: Preprocessing) -> dict[int, tuple[float, float]]:
    """By depth. It passes over glints and clouds, whose values would leave all else dark.

    The ends are powers of two, so that most samples of one sensor's images get the same.
    """
    count = min(catalog.own_count, 20 * _SAMPLE) if catalog.sequential else catalog.own_count
    rows = np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int))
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

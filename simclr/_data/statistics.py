"""The mean and deviation of each band, over the pixels that hold data."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from simclr._data.images import ImageSet, in_batches, sample
from simclr._data.preprocessing import Pixels
from simclr._data.views.pipeline import center_view
from simclr._data.workers import chunk_rows, decode_chunks, workers_for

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

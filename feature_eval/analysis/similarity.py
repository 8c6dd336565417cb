"""Finds the nearest neighbours of query images in a data set."""

import os
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from simclr.data import ImageSet, in_batches
from simclr.io.console import Progress
from simclr.manifest import file_of
from simclr.neighbours import nearest

_QUERY_BATCH = 4096


def find_in(data: ImageSet, queries: ImageSet) -> np.ndarray:
    """Returns the index in `data` of each query's own file or archive member, or -1."""

    def identities(images: ImageSet) -> Iterator[object]:
        reader, stamps = images.manifest.reader, images.manifest.stamps
        for row in images.splits.train.tolist():
            if file := file_of(reader, row):
                yield os.path.realpath(file)
            else:
                yield object() if stamps is None else int(stamps[row])

    indices = {identity: index for index, identity in enumerate(identities(data))}
    return np.array([indices.get(identity, -1) for identity in identities(queries)], np.int64)


def nearest_pairs(
    queries: Tensor, data: Tensor, own_index: np.ndarray, top_k: int, device: torch.device
) -> Iterator[tuple[int, int, float]]:
    """Returns (query, neighbour, cosine) for each query's `top_k` neighbours, the closest first.

    `own_index` is each query's index in the data, or -1, so that no image is its own neighbour.
    """
    pairs = []
    with Progress("searching", len(own_index)) as progress:
        for batch in in_batches(np.arange(len(own_index)), _QUERY_BATCH):
            found = nearest(queries[torch.from_numpy(batch)].to(device), [data], top_k + 1)
            cosines, indices = (each.numpy(force=True) for each in found)
            is_other = indices != own_index[batch, None]
            is_kept = is_other & (is_other.cumsum(axis=1) <= top_k)
            pairs.append((batch[is_kept.nonzero()[0]], indices[is_kept], cosines[is_kept]))
            progress.advance(len(batch))
    first, second, cosines = map(np.concatenate, zip(*pairs, strict=True))
    cosines = cosines.astype(np.float64).clip(-1, 1).round(6)
    return ((first[i], second[i], cosines[i]) for i in np.argsort(-cosines, kind="stable"))

"""A disk cache of features, keyed by image content, so that no image is embedded twice."""

import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from simclr.data.image_set import ImageSet
from simclr.io.files import atomic
from simclr.io.fingerprints import fingerprint

ROWS_PER_SHARD = 4096
_SECONDS_PER_SHARD = 20  # the most work that is lost if the process is killed
_VERSION = 3  # raise it whenever the same weights and images give other features or baselines


def cache_key(*parts: Any) -> str:
    """Names a cache entry. Unlike a fingerprint, the name may change between releases."""
    arrays = (part if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return fingerprint(_VERSION, *arrays)


def image_keys(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    facts = images.store.facts[rows]
    height, width = facts["size"].astype(np.uint64).T  # an array's digest does not cover its shape
    return np.asarray(facts["digest"].astype(np.uint64) ^ (height << np.uint64(32) | width))


class FeatureCache:
    """A folder of shards. Each is written atomically, so several jobs can add to it at once."""

    def __init__(self, folder: Path, width: int) -> None:
        self._folder = folder
        self._record = np.dtype([("key", np.uint64), ("features", np.float32, (width,))])

    def has(self, keys: np.ndarray) -> np.ndarray:
        known = [keys[:0], *(np.array(shard["key"]) for shard in self._shards())]
        return np.isin(keys, np.concatenate(known))

    def add(self, keys: np.ndarray, batches: Iterable[Tensor]) -> None:
        """Stores features as they arrive. The batches are in the order of `keys`."""
        pending, written_at = list[np.ndarray](), time.monotonic()
        for features in batches:
            records = np.empty(len(features), self._record)
            records["key"], keys = np.split(keys, [len(features)])
            records["features"] = features.numpy()
            pending.append(records)
            is_due = time.monotonic() - written_at > _SECONDS_PER_SHARD
            if is_due or not len(keys) or sum(map(len, pending)) >= ROWS_PER_SHARD:
                with atomic(self._folder / f"{time.time_ns()}-{uuid.uuid4().hex}.piece") as draft:
                    np.concatenate(pending).tofile(draft)
                pending, written_at = [], time.monotonic()

    def read(self, keys: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Copies the keys' features to `into[places]`. The oldest record of a key is used."""
        distinct, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        for shard in self._shards(latest_first=True):
            found = np.searchsorted(distinct, shard["key"]).clip(max=len(distinct) - 1)
            is_wanted = distinct[found] == shard["key"]
            into[places[first[found[is_wanted]]]] = shard["features"][is_wanted]
        repeated = np.flatnonzero(first[copies] != np.arange(len(keys)))
        into[places[repeated]] = into[places[first[copies[repeated]]]]

    def _shards(self, latest_first: bool = False) -> Iterator[np.ndarray]:
        for path in sorted(self._folder.glob("*.piece"), reverse=latest_first):
            if (size := path.stat().st_size) and not size % self._record.itemsize:  # else damaged
                yield np.memmap(path, self._record, "r")

"""The cache of features on disk, by each image's content, so that no image is embedded twice."""

import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from simclr.data.image_set import ImageSet
from simclr.io.files import atomic
from simclr.io.fingerprints import fingerprint

ROWS_A_PIECE = 4096
_SECONDS_A_PIECE = 20  # the most that a kill can lose
_VERSION = 3  # raise it whenever the same weights and images give other features or baselines


def cache_key(*parts: Any) -> str:
    """A name in the cache. Unlike a fingerprint, it may change from release to release."""
    arrays = (part if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return fingerprint(_VERSION, *arrays)


def image_keys(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    facts = images.store.facts[rows]
    height, width = facts["size"].astype(np.uint64).T  # an array's digest does not cover its shape
    return np.asarray(facts["digest"].astype(np.uint64) ^ (height << np.uint64(32) | width))


class FeatureCache:
    """A folder of pieces, each written whole, so that several jobs can add to it at once."""

    def __init__(self, folder: Path, width: int) -> None:
        self._folder = folder
        self._record = np.dtype([("key", np.uint64), ("features", np.float32, (width,))])
        self._waiting: list[np.ndarray] = []
        self._written_at = time.monotonic()

    def has(self, keys: np.ndarray) -> np.ndarray:
        known = [keys[:0], *(np.array(piece["key"]) for piece in self._pieces())]
        return np.isin(keys, np.concatenate(known))

    def add(self, keys: np.ndarray, features: Tensor) -> None:
        records = np.empty(len(keys), self._record)
        records["key"], records["features"] = keys, features.numpy()
        self._waiting.append(records)
        is_due = time.monotonic() - self._written_at > _SECONDS_A_PIECE
        if is_due or sum(map(len, self._waiting)) >= ROWS_A_PIECE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            name = f"{time.time_ns()}-{uuid.uuid4().hex}.piece"
            with atomic(self._folder / name) as draft:
                np.concatenate(self._waiting).tofile(draft)
        self._waiting, self._written_at = [], time.monotonic()

    def read(self, keys: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Writes each key's features to its place. Of two records of one key, the first counts."""
        distinct, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        for piece in self._pieces(latest_first=True):
            found = np.searchsorted(distinct, piece["key"]).clip(max=len(distinct) - 1)
            is_wanted = distinct[found] == piece["key"]
            into[places[first[found[is_wanted]]]] = piece["features"][is_wanted]
        repeated = np.flatnonzero(first[copies] != np.arange(len(keys)))
        into[places[repeated]] = into[places[first[copies[repeated]]]]

    def _pieces(self, latest_first: bool = False) -> Iterator[np.ndarray]:
        for path in sorted(self._folder.glob("*.piece"), reverse=latest_first):
            if (size := path.stat().st_size) and not size % self._record.itemsize:  # else damaged
                yield np.memmap(path, self._record, "r")

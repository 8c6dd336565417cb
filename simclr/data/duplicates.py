"""Groups the copies and near-copies within one data set into "families".

Signatures propose candidate pairs, and a comparison of the pixels confirms each. A row's family is
identified by the family's first row.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from simclr.config.dataset import DatasetSettings
from simclr.data.signatures import close_pairs, max_family_size
from simclr.data.store import Store
from simclr.data.workers import Chunk, chunk_rows, decode_rows
from simclr.images.spec import DecodeSpec
from simclr.io.cache import CacheEntry, temporary_file
from simclr.io.console import Progress
from simclr.io.files import atomic
from simclr.io.fingerprints import fingerprint

_VERSION = 3  # part of the cache key: raise it whenever the families or the related images change
_SIDE = 96  # images are compared at this size, or at that of the smaller one


def families_of(store: Store, settings: DatasetSettings) -> np.ndarray:
    """Returns each row's family."""
    return cached_rows(store, settings, lambda: _find_families(store))


def cached_rows(
    store: Store, settings: DatasetSettings, find: Callable[[], np.ndarray], *key: object
) -> np.ndarray:
    """Caches an int64 for each row, and shares the result between encoders."""
    if not settings.cache or store.manifest.stamps is None:
        return find()
    digests = np.ascontiguousarray(store.facts["digest"])
    name = fingerprint(_VERSION, digests, store.spec.bands, store.spec.band_axis, *key)
    with CacheEntry("families", name, settings.cache_gb) as entry:
        if entry.path.is_file() and entry.path.stat().st_size == digests.nbytes:
            return np.fromfile(entry.path, np.int64)
        found = find()
        with atomic(entry.path) as draft:
            found.tofile(draft)
        return found


def families_from_names(names: list[str], copies: Sequence[Sequence[str]]) -> np.ndarray:
    """Returns each row's family, from the lists of image names that a run recorded."""
    family_of = {name: -1 - number for number, family in enumerate(copies) for name in family}
    return first_occurrence(np.array([family_of.get(name, row) for row, name in enumerate(names)]))


def signatures_in(store: Store, rows: np.ndarray) -> np.ndarray:
    """Returns the signatures of sorted rows, decoding thumbnails if the store holds only crops."""
    if store.pixels is None or store.spec.has_signatures or not len(rows):
        return store.facts["signature"][rows]
    chunks = _decode_rows(store, store.spec.thumbnail(), rows)
    return np.concatenate([chunk.facts["signature"] for chunk in chunks])


def first_occurrence(keys: np.ndarray) -> np.ndarray:
    """For each key, the index of its first occurrence."""
    _, first, place = np.unique(keys, return_index=True, return_inverse=True)
    return first[place].astype(np.int64)


def partition_by(keys: Iterable[Hashable]) -> np.ndarray:
    """`first_occurrence` for keys of any type."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def _find_families(store: Store) -> np.ndarray:
    facts, families = store.facts, np.arange(len(store.facts), dtype=np.int64)
    readable = np.flatnonzero(facts["bands"] > 0)
    families[readable] = readable[first_occurrence(facts["pixels"][readable])]
    distinct = np.unique(families[readable])
    signatures = signatures_in(store, distinct)
    has_detail = signatures.any(axis=(1, 2))
    pairs = distinct[has_detail][close_pairs(signatures[has_detail])]
    if not len(pairs):
        return families
    return _merge_pairs(store, pairs, max_family_size(int(has_detail.sum())))[families]


def _merge_pairs(store: Store, pairs: np.ndarray, largest: int) -> np.ndarray:
    """Merges the confirmed pairs, closest first, into families of at most `largest` rows."""
    from simclr.data.comparison import is_same_picture  # scipy is slow to import

    rows, sides = np.unique(pairs), store.facts["size"].min(axis=1)
    side = min(_SIDE, int(sides.max()))
    first_of, members = np.arange(len(sides), dtype=np.int64), {row: [row] for row in rows}
    with temporary_file() as file, Progress("looking for copies", len(pairs)) as progress:
        for levels in comparison_images(store, rows, side):
            file.write(levels.tobytes())
        file.flush()
        images = np.memmap(file, np.float16, "r", shape=(len(rows), side, side, 3))
        for pair in pairs:
            progress.advance(1)
            first, second = sorted(first_of[pair])
            # Unlike connected components, this cannot chain a whole video into one family.
            if first == second or len(members[first]) + len(members[second]) > largest:
                continue
            both = torch.from_numpy(images[np.searchsorted(rows, pair)]).float().permute(0, 3, 1, 2)
            if (smaller := int(sides[pair].min())) < side:
                both = F.interpolate(both, smaller, mode="bicubic", antialias=True)
            if is_same_picture(*both.permute(0, 2, 3, 1).contiguous().numpy()):
                first_of[members[second]] = first
                members[first] += members.pop(second)
    return first_of


def comparison_images(store: Store, rows: np.ndarray, side: int) -> Iterator[np.ndarray]:
    """Yields chunks of whole images as float16 [n, side, side, 3], with values from 0 to 255."""
    channels = 3 if store.spec.shape[2] == 1 else store.spec.shape[2]
    spec = replace(store.spec.thumbnail(), shape=(side, side, channels), digest_pixels=False)
    # Draft mode can stretch a JPEG by a pixel, so it is opened large enough to hide that.
    for chunk in _decode_rows(store, replace(spec, least_side=8 * side), rows):
        values = chunk.values.astype(np.float32)
        if channels != 3:
            values = values.mean(axis=3, keepdims=True).repeat(3, axis=3)
        for place in np.flatnonzero(chunk.facts["depth"]):
            low, high = np.quantile(values[place], (0.001, 0.999))  # ignores hot pixels
            values[place] = (values[place] - low) * (255 / (high - low or 1))
        yield values.clip(0, 255).astype(np.float16)


def _decode_rows(store: Store, spec: DecodeSpec, rows: np.ndarray) -> Iterator[Chunk]:
    workers = min(store.workers, (len(rows) - 1) // chunk_rows(spec))  # none for a single chunk
    return decode_rows(store.manifest.reader, spec, rows, workers)

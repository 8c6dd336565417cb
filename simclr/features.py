"""Feature stores: the features of a data set's rows, computed on demand and cached on disk."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, median, median_low
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.config.dataset import DatasetSettings
from simclr.data import ImageSet, in_batches
from simclr.engine import World, choose_device, choose_frozen_precision, joined_world
from simclr.io.cache import CacheEntry, reporting_errors, scratch_matrix
from simclr.io.clock import now
from simclr.io.console import Progress, notice
from simclr.io.files import atomic
from simclr.io.fingerprints import fingerprint
from simclr.models import (
    Encoder,
    JoinedWeights,
    Weights,
    check_finite,
    inference_batch_size,
    join_features,
)

Output = TypeVar("Output")
PerBatch = Callable[[list[np.ndarray]], Generator[Output, None, None]]  # one output for each batch
_PIXEL_SIDE, _PIXEL_VALUES = 32, 3072  # the most that the raw-pixel baseline keeps of an image
_CHUNK = 128  # the images that are embedded before the time is first checked
_TIMINGS, _FAST_SECONDS = 7, 0.03  # a model that needs less for an image is timed several times
_TIMED_BATCHES = 64  # the speed is that of this many latest batches
_ROWS_PER_SHARD = 4096
_SECONDS_PER_SHARD = 20  # the most work that is lost if the process is killed
_VERSION = 4  # raise it whenever the same weights and images give other features or baselines


class Speed(NamedTuple):
    """The seconds that an image takes, if its features are not cached."""

    decoding: float  # that the network waits for it
    network: float

    def scaled(self, factor: float = 1) -> float:
        """The total, if the network did `factor` times the work."""
        return max(self.decoding + factor * self.network, 1e-6)


class FeatureStore(ABC):
    """Gives the features of any rows. It knows nothing about labels."""

    widths: tuple[int, ...]  # each encoder's number of features, in the order of their columns

    @abstractmethod
    def prefetch(self, rows: np.ndarray) -> None:
        """Computes these rows for rank 0. Every process must call it."""

    @abstractmethod
    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Returns a matrix of features and the indices of these rows in it, without a copy."""


class FixedFeatures(FeatureStore):
    """Features that are already computed, such as those read from files."""

    def __init__(self, blocks: list[tuple[np.ndarray, Tensor]], widths: tuple[int, ...]) -> None:
        """Each block is (sorted rows, their features). A request must stay within one block."""
        self._blocks, self.widths = blocks, widths

    @classmethod
    def joining(cls, stores: Sequence[FeatureStore], rows: np.ndarray) -> Self:
        """Concatenates the features of these sorted rows from several stores, in memory."""
        parts = [values[places] for values, places in (store.locate(rows) for store in stores)]
        return cls([(rows, torch.cat(parts, dim=1))], tuple(part.shape[1] for part in parts))

    def prefetch(self, rows: np.ndarray) -> None:
        return

    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        known, values = next(block for block in self._blocks if rows[0] in block[0])
        return values, np.searchsorted(known, rows)


class _ComputedFeatures(FeatureStore):
    """Computes each row once, and keeps it in a temporary file."""

    def __init__(self, images: ImageSet, world: World) -> None:
        self.images, self.world = images, world
        self._is_computed = np.zeros(len(images.manifest.names), bool)

    @abstractmethod
    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Writes the features of `rows` to `into[places]` on rank 0. Every process calls it."""

    @cached_property
    def _values(self) -> np.ndarray:
        return scratch_matrix(len(self._is_computed), sum(self.widths))

    def prefetch(self, rows: np.ndarray) -> None:
        if len(missing := rows[~self._is_computed[rows]]):
            self._write(missing, self._values, missing)
            self._is_computed[missing] = True

    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        # Only rank 0 calls this, so computing here would wait for the other processes for ever.
        assert self.world.size == 1 or self._is_computed[rows].all(), "prefetch these rows first"
        self.prefetch(rows)
        return torch.from_numpy(self._values), rows

    def embed(self, rows: np.ndarray) -> Tensor:
        """Returns features [N, D] that are backed by a temporary file, and does not keep them."""
        values = scratch_matrix(len(rows), sum(self.widths))
        self._write(rows, values, np.arange(len(rows)))
        return torch.from_numpy(values)


class EncoderFeatures(_ComputedFeatures):
    """The features of a frozen encoder, or of several that are joined."""

    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        super().__init__(images, world)
        self.weights, self.settings = weights, settings
        self._timings = [deque[Speed](maxlen=_TIMED_BATCHES) for _ in weights.members()]

    @cached_property
    def _members(self) -> list["_CachedEncoder"]:
        pairs = zip(self.weights.members(), self._timings, strict=True)
        return [_CachedEncoder(weights, self, timings) for weights, timings in pairs]

    @cached_property
    def widths(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(member.encoder.num_features for member in self._members)

    def free_networks(self) -> None:
        """Frees the networks' memory. They are built again if more rows are requested."""
        vars(self).pop("_members", None)

    def seconds_per_image(self) -> float:
        """The time that the networks need for an image that is not cached."""
        return sum(member.encoder.seconds_per_image() for member in self._members)

    def images_per_second(self) -> float:
        """The speed of the networks, without decoding. A fast one is timed several times."""
        timings = [self.seconds_per_image()]
        while len(timings) < _TIMINGS and timings[0] < _FAST_SECONDS:
            timings.append(self.seconds_per_image())
        return 1 / median(timings)

    @property
    def speed(self) -> Speed:
        """Measured on the latest batches that were really computed. A cold one has no effect."""
        decoding = sum(fmean(x.decoding for x in its) for its in self._timings if its)
        # A GPU builds a plan in its first call, which then takes far longer than the later ones.
        if min(map(len, self._timings)) < (1 if self.world.device.type == "cpu" else 2):
            return Speed(decoding, self._seconds_on_random_input)
        return Speed(decoding, sum(median_low(x.network for x in its) for its in self._timings))

    @cached_property
    def _seconds_on_random_input(self) -> float:
        return self.seconds_per_image()

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        parts = np.split(into, np.cumsum(self.widths)[:-1], axis=1)
        for member, part in zip(self._members, parts, strict=True):
            member.write(rows, part, places)
        if isinstance(self.weights, JoinedWeights):
            for some in in_batches(places, _ROWS_PER_SHARD):
                into[some] = join_features([torch.from_numpy(part[some]) for part in parts]).numpy()


class PixelFeatures(_ComputedFeatures):
    """Downscaled pixels as features, for the raw-pixel baseline."""

    @cached_property
    def widths(self) -> tuple[int, ...]:  # type: ignore[override]
        height, width, channels = self.images.preprocessing.input_shape
        return (small_pixels(torch.zeros(1, channels, height, width)).shape[1],)

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        device = self.world.device
        batches = in_batches(
            rows, inference_batch_size(self.images.preprocessing.input_shape, device)
        )
        inputs = partial(self.images.plain, device=device)
        _scatter(outputs_in_order(small_pixels, inputs, batches, self.world), into, places)


class _CachedEncoder:
    """A single encoder that looks its images up in the disk cache before it embeds them."""

    def __init__(self, weights: Weights, store: EncoderFeatures, timings: deque[Speed]) -> None:
        self._timings = timings
        self._weights, self._world, self._settings = weights, store.world, store.settings
        self._images = store.images.seen_as(weights.preprocessing, store.settings)
        self.encoder = Encoder(weights, store.world.frozen_precision).to(store.world.device)

    def write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        # A user's module is never cached, because the digest of its weights misses its code.
        if self._weights.is_custom or not self._settings.may_cache:
            _scatter(self._embed(rows), into, places)
            return
        facts, width = self._images.store.facts[rows], self.encoder.num_features
        sides = facts["size"].astype(np.uint64).T  # an array's digest does not cover its shape
        keys = facts["digest"].astype(np.uint64) ^ (sides[0] << np.uint64(32) | sides[1])
        with CacheEntry("features", self._key, self._settings.cache_gb) as entry:
            cache = _FeatureCache(entry.path, width)
            if len(missing := self._world.on_rank_zero(lambda: np.flatnonzero(~cache.has(keys)))):
                entry.make_room(4 * len(missing) * width)
                cache.add(keys[missing], self._embed(rows[missing]))
            if self._world.is_rank_zero:
                cache.read(keys, into, places)

    @cached_property
    def _key(self) -> str:
        images, world = self._images, self._world
        how = images.preprocessing, images.store.spec, world.device.type, world.frozen_precision
        return cache_key(self._weights.digest(), *how)

    def _embed(self, rows: np.ndarray) -> Iterator[Tensor]:
        asked, inputs = now(), partial(self._images.plain, device=self._world.device)

        def infer(batch: Tensor) -> Tensor:
            nonlocal asked
            decoded, features = now(), self.encoder.infer(batch)
            seconds = decoded - asked, now() - decoded
            self._timings.append(Speed(*(each / len(batch) for each in seconds)))
            asked = now()
            return features

        batches = in_batches(rows, self.encoder.batch_size)
        for features in outputs_in_order(infer, inputs, batches, self._world):
            yield check_finite(features, self._weights.origin)


def prefetch_for(
    seconds: float, stores: Sequence[EncoderFeatures], rows: np.ndarray, at_least: int = _CHUNK
) -> int:
    """Embeds rows in order with each store, for this long. Returns how many it embedded."""
    end, done, count = now() + seconds, 0, at_least

    def next_count() -> int:
        cost = sum(store.speed.scaled() for store in stores)
        affordable = int(min(len(rows), max(0.0, end - now()) / cost))
        return affordable if affordable < _CHUNK else min(affordable // 2, 8 * _CHUNK)

    while True:
        for store in stores:
            store.prefetch(np.sort(rows[done : done + count]))
        if (done := min(len(rows), done + count)) == len(rows):
            return done
        if (count := stores[0].world.on_rank_zero(next_count)) < min(_CHUNK // 8, len(rows) - done):
            return done


@contextmanager
def inference_world(device_name: str, precision: str) -> Iterator[World]:
    """Sets up the device, the process group and the precision for running frozen encoders."""
    device = choose_device(device_name)
    chosen = choose_frozen_precision(precision, device)
    if precision == "auto":
        notice(f"features are computed in {chosen}; the setting precision changes that")
    with joined_world(device) as world:
        yield replace(world, frozen_precision=chosen)


def map_batches(
    compute: PerBatch[Output], batches: list[np.ndarray], world: World
) -> Iterator[Output]:
    """Divides batches of rows among the processes, each of which computes an output for each.

    Every process must exhaust this iterator. Rank 0 gets all outputs, in order.
    """
    with closing(compute(batches[world.rank :: world.size])) as outputs:
        for _ in range(0, len(batches), world.size):
            yield from (each for each in world.collect(next(outputs, None)) if each is not None)


@torch.no_grad()
def outputs_in_order(
    network: Callable[[Tensor], Tensor],
    load: PerBatch[Tensor],
    batches: list[np.ndarray],
    world: World,
) -> Iterator[Tensor]:
    """`map_batches` for a network, with a progress bar. The outputs are float32, on the CPU."""

    def compute(own: list[np.ndarray]) -> Generator[Tensor, None, None]:
        with closing(load(own)) as loaded:
            yield from (network(inputs).float().cpu() for inputs in loaded)

    with Progress("embedding", len(batches)) as progress:
        for output in map_batches(compute, batches, world):
            yield output
            progress.advance(1)


def small_pixels(inputs: Tensor) -> Tensor:
    """Average-pools images [N, C, H, W] to a few thousand values each, and flattens them."""
    height, width = inputs.shape[2:]
    shrink = min(1, _PIXEL_SIDE / max(height, width), (_PIXEL_VALUES / inputs[0].numel()) ** 0.5)
    size = max(1, int(height * shrink + 1e-6)), max(1, int(width * shrink + 1e-6))
    return F.adaptive_avg_pool2d(inputs.cpu(), size).flatten(1)


def _scatter(batches: Iterable[Tensor], into: np.ndarray, places: np.ndarray) -> None:
    done = 0
    for batch in batches:
        into[places[done : done + len(batch)]] = batch.numpy()
        done += len(batch)


def cache_key(*parts: Any) -> str:
    """Names a cache entry. Unlike a fingerprint, the name may change between releases."""
    arrays = (part if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return fingerprint(_VERSION, *arrays)


class _FeatureCache:
    """Features by image content, in shards that several jobs can add at once."""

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
            if is_due or not len(keys) or sum(map(len, pending)) >= _ROWS_PER_SHARD:
                path = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex}.piece"
                with atomic(path) as draft, reporting_errors(self._folder.parents[1]):
                    draft.write_bytes(np.concatenate(pending).tobytes())
                pending, written_at = [], time.monotonic()

    def read(self, keys: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Copies the keys' features to `into[places]`. The oldest record of a key is used."""
        distinct, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        for shard in self._shards():
            found = np.searchsorted(distinct, shard["key"]).clip(max=len(distinct) - 1)
            is_wanted = distinct[found] == shard["key"]
            into[places[first[found[is_wanted]]]] = shard["features"][is_wanted]
        repeated = np.flatnonzero(first[copies] != np.arange(len(keys)))
        into[places[repeated]] = into[places[first[copies[repeated]]]]

    def _shards(self) -> Iterator[np.ndarray]:
        for path in sorted(self._folder.glob("*.piece"), reverse=True):  # the latest first
            if (size := path.stat().st_size) and not size % self._record.itemsize:  # else damaged
                yield np.memmap(path, self._record, "r")

"""FeatureStore: an encoder's features of given rows, made on demand and cached by content."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.feature_cache import ROWS_A_PIECE, FeatureCache, cache_key, image_keys
from simclr.config.dataset import DatasetSettings
from simclr.data.cache import CacheEntry
from simclr.data.image_set import ImageSet, in_batches
from simclr.engine.devices import choose_device, choose_frozen_precision
from simclr.engine.distributed import World, joined
from simclr.io.console import Progress, notice
from simclr.models.encoder import batch_for
from simclr.models.frozen import FrozenEncoder
from simclr.models.joined import join_features
from simclr.models.weights import Weights

BatchLoader = Callable[[Iterable[np.ndarray]], Generator[Tensor, None, None]]
_PIXEL_SIDE, _PIXEL_VALUES = 32, 3072


class FeatureStore(ABC):
    """Features by row. It knows nothing of labels."""

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The width of each encoder whose features lie side by side."""

    @abstractmethod
    def prefetch(self, rows: np.ndarray) -> None:
        """Makes these rows ready for the lead process. Every process of a job must call it."""

    @abstractmethod
    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """A matrix of features, and the places of these rows in it."""


class FixedFeatures(FeatureStore):
    """Features that exist already, such as those of files. One request stays within one block."""

    def __init__(
        self, blocks: Sequence[tuple[np.ndarray, Tensor]], widths: tuple[int, ...]
    ) -> None:
        """Each block has sorted rows, and their features."""
        self._blocks, self._widths = blocks, widths

    @classmethod
    def joining(cls, stores: Sequence[FeatureStore], rows: np.ndarray) -> Self:
        """The features that several stores have of these sorted rows, side by side in memory."""
        parts = [values[places] for values, places in (store.locate(rows) for store in stores)]
        return cls([(rows, torch.cat(parts, dim=1))], tuple(part.shape[1] for part in parts))

    @property
    def widths(self) -> tuple[int, ...]:
        return self._widths

    def prefetch(self, rows: np.ndarray) -> None:
        return

    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        known, values = next(block for block in self._blocks if rows[0] in block[0])
        return values, np.searchsorted(known, rows)


class _ComputedFeatures(FeatureStore):
    """Computes each row once, and keeps it in a temporary file."""

    def __init__(self, images: ImageSet, world: World) -> None:
        self.images, self._world = images, world
        self._is_computed = np.zeros(len(images.manifest.names), bool)

    @abstractmethod
    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        """Every process of a job calls it, and the lead gets the features."""

    @cached_property
    def _values(self) -> np.ndarray:
        return _scratch(len(self._is_computed), sum(self.widths))

    def count_missing(self, rows: np.ndarray) -> int:
        return int((~self._is_computed[rows]).sum())

    def prefetch(self, rows: np.ndarray) -> None:
        if len(missing := rows[~self._is_computed[rows]]):
            self._write(missing, self._values, missing)
            self._is_computed[missing] = True

    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        # The lead alone calls this, and would wait for the other processes for ever.
        assert self._world.size == 1 or self._is_computed[rows].all(), "prefetch these rows first"
        self.prefetch(rows)
        return torch.from_numpy(self._values), rows

    def embed(self, rows: np.ndarray) -> Tensor:
        """[N, D] in a temporary file of its own, which the store does not keep."""
        values = _scratch(len(rows), sum(self.widths))
        self._write(rows, values, np.arange(len(rows)))
        return torch.from_numpy(values)


class EncoderFeatures(_ComputedFeatures):
    """The features of a frozen encoder, or of several that are joined."""

    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        super().__init__(images, world)
        self.weights, self._settings = weights, settings

    @cached_property
    def _members(self) -> list["_CachedEncoder"]:
        images, settings = self.images, self._settings
        return [
            _CachedEncoder(
                each, images.seen_as(each.preprocessing, settings), self._world, settings
            )
            for each in self.weights.members()
        ]

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(member.frozen.width for member in self._members)

    def free_networks(self) -> None:
        """Frees their memory. They are built again if more rows are asked for."""
        vars(self).pop("_members", None)

    def seconds_an_image(self) -> float:
        """Times the encoder on images that are not in the cache."""
        return sum(member.frozen.seconds_an_image() for member in self._members)

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        parts = np.split(into, np.cumsum(self.widths)[:-1], axis=1)
        for member, part in zip(self._members, parts, strict=True):
            member.write(rows, part, places)
        if self.weights.parts:
            for some in in_batches(places, ROWS_A_PIECE):
                into[some] = join_features([torch.from_numpy(part[some]) for part in parts]).numpy()


class PixelFeatures(_ComputedFeatures):
    """The images themselves, made small."""

    @cached_property
    def widths(self) -> tuple[int, ...]:
        height, width, bands = self.images.preprocessing.input_shape
        return (small_pixels(torch.zeros(1, bands, height, width)).shape[1],)

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        device = self._world.device
        batches = in_batches(rows, batch_for(self.images.preprocessing.input_shape, device))
        inputs = partial(self.images.plain, device=device)
        _scatter(outputs_in_order(small_pixels, inputs, batches, self._world), into, places)


class _CachedEncoder:
    """One encoder, behind the cache on disk."""

    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self._is_cached = settings.may_cache and not weights.is_custom  # no digest covers its code
        self.frozen = FrozenEncoder(weights, world.device, world.frozen_precision, self._is_cached)
        self._images, self._world, self._limit = images, world, settings.cache_gb
        self._digests: dict[int, str] = {}

    def write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        if not self._is_cached:
            _scatter((features[0] for features in self._embed(rows)), into, places)
            return
        keys, width = image_keys(self._images, rows), self.frozen.width
        with ExitStack() as held:
            own = held.enter_context(self._entry(self.frozen.weights))
            cache = FeatureCache(own.path, width)
            if len(missing := self._world.on_rank_zero(lambda: np.flatnonzero(~cache.has(keys)))):
                entries = [own, *(held.enter_context(self._entry(w)) for w in self.frozen.others)]
                own.make_room(4 * len(missing) * width * len(entries))
                self._fill(entries, rows[missing], keys[missing])
            if self._world.is_rank_zero:
                cache.read(keys, into, places)

    def _entry(self, weights: Weights) -> CacheEntry:
        if id(weights) not in self._digests:
            self._digests[id(weights)] = weights.digest()
        images, world = self._images, self._world
        how = images.preprocessing, images.store.spec, world.device.type, world.frozen_precision
        return CacheEntry("features", cache_key(self._digests[id(weights)], *how), self._limit)

    def _fill(self, entries: list[CacheEntry], rows: np.ndarray, keys: np.ndarray) -> None:
        caches, done = [FeatureCache(entry.path, self.frozen.width) for entry in entries], 0
        for batch in self._embed(rows):
            for cache, features in zip(caches, batch, strict=True):
                cache.add(keys[done : done + len(features)], features)
            done += batch.shape[1]
        for cache in caches:
            cache.flush()

    def _embed(self, rows: np.ndarray) -> Iterator[Tensor]:
        inputs = partial(self._images.plain, device=self._world.device)
        batches = in_batches(rows, self.frozen.batch_size)
        for features in outputs_in_order(self.frozen, inputs, batches, self._world):
            self.frozen.checked(features[0])
            yield features


@contextmanager
def inference_world(device_name: str, precision: str) -> Iterator[World]:
    """The device, the processes and the precision in which frozen encoders run."""
    device = choose_device(device_name)
    chosen = choose_frozen_precision(precision, device)
    if precision == "auto":
        notice(f"features are computed in {chosen}; the setting precision changes that")
    with joined(device) as world:
        yield replace(world, frozen_precision=chosen)


@torch.no_grad()
def outputs_in_order(
    network: Callable[[Tensor], Tensor],
    inputs: BatchLoader,
    batches: list[np.ndarray],
    world: World,
) -> Iterator[Tensor]:
    """Runs a network over batches, which the processes take in turn. The lead gets every result."""
    own = batches[world.rank :: world.size]
    with closing(inputs(own)) as loaded, Progress("embedding", len(batches)) as progress:
        for _ in range(0, len(batches), world.size):
            batch = next(loaded, None)
            result = None if batch is None else network(batch).float().cpu()
            yield from (part for part in world.collect(result) if part is not None)
            progress.advance(world.size)


def small_pixels(inputs: Tensor) -> Tensor:
    """Images [N, C, H, W] averaged down to a few thousand values each."""
    height, width = inputs.shape[2:]
    shrink = min(1, _PIXEL_SIDE / max(height, width), (_PIXEL_VALUES / inputs[0].numel()) ** 0.5)
    size = max(1, int(height * shrink + 1e-6)), max(1, int(width * shrink + 1e-6))
    return F.adaptive_avg_pool2d(inputs.cpu(), size).flatten(1)


def _scratch(rows: int, width: int) -> np.ndarray:
    """Zeros on disk, which take room only once written, and go with their last view."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _scatter(batches: Iterable[Tensor], into: np.ndarray, places: np.ndarray) -> None:
    done = 0
    for batch in batches:
        into[places[done : done + len(batch)]] = batch.numpy()
        done += len(batch)

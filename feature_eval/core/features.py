"""Feature stores: the features of a data set's rows, computed on demand and cached on disk."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.feature_cache import ROWS_PER_SHARD, FeatureCache, cache_key, image_keys
from simclr.config.dataset import DatasetSettings
from simclr.data.image_set import ImageSet, in_batches
from simclr.engine.devices import choose_device, choose_frozen_precision
from simclr.engine.distributed import World, joined
from simclr.io.cache import CacheEntry
from simclr.io.console import Progress, notice
from simclr.models.encoder import Encoder, batch_for, check_finite
from simclr.models.joined import join_features
from simclr.models.weights import JoinedWeights, Weights

Batch = TypeVar("Batch")
Output = TypeVar("Output")
_PIXEL_SIDE, _PIXEL_VALUES = 32, 3072  # the most that the raw-pixel baseline keeps of an image


class FeatureStore(ABC):
    """Gives the features of any rows. It knows nothing about labels."""

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The number of features of each encoder, in the order in which they are concatenated."""

    @abstractmethod
    def prefetch(self, rows: np.ndarray) -> None:
        """Computes these rows for rank 0. Every process must call it."""

    @abstractmethod
    def locate(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Returns a matrix of features and the indices of these rows in it, without a copy."""


class FixedFeatures(FeatureStore):
    """Features that are already computed, such as those read from files."""

    def __init__(
        self, blocks: Sequence[tuple[np.ndarray, Tensor]], widths: tuple[int, ...]
    ) -> None:
        """Each block is (sorted rows, their features). A request must stay within one block."""
        self._blocks, self._widths = blocks, widths

    @classmethod
    def joining(cls, stores: Sequence[FeatureStore], rows: np.ndarray) -> Self:
        """Concatenates the features of these sorted rows from several stores, in memory."""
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
        """Writes the features of `rows` to `into[places]` on rank 0. Every process calls it."""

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
        # Only rank 0 calls this, so computing here would wait for the other processes for ever.
        assert self._world.size == 1 or self._is_computed[rows].all(), "prefetch these rows first"
        self.prefetch(rows)
        return torch.from_numpy(self._values), rows

    def embed(self, rows: np.ndarray) -> Tensor:
        """Returns features [N, D] that are backed by a temporary file, and does not keep them."""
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
        return tuple(member.encoder.num_features for member in self._members)

    def free_networks(self) -> None:
        """Frees the networks' memory. They are built again if more rows are requested."""
        vars(self).pop("_members", None)

    def seconds_an_image(self) -> float:
        """The time that the networks need for an image that is not cached."""
        return sum(member.encoder.seconds_per_image() for member in self._members)

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        parts = np.split(into, np.cumsum(self.widths)[:-1], axis=1)
        for member, part in zip(self._members, parts, strict=True):
            member.write(rows, part, places)
        if isinstance(self.weights, JoinedWeights):
            for some in in_batches(places, ROWS_PER_SHARD):
                into[some] = join_features([torch.from_numpy(part[some]) for part in parts]).numpy()


class PixelFeatures(_ComputedFeatures):
    """Downscaled pixels as features, for the raw-pixel baseline."""

    @cached_property
    def widths(self) -> tuple[int, ...]:
        height, width, channels = self.images.preprocessing.input_shape
        return (small_pixels(torch.zeros(1, channels, height, width)).shape[1],)

    def _write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        device = self._world.device
        batches = in_batches(rows, batch_for(self.images.preprocessing.input_shape, device))
        inputs = partial(self.images.plain, device=device)
        _scatter(outputs_in_order(small_pixels, inputs, batches, self._world), into, places)


class _CachedEncoder:
    """A single encoder that looks its images up in the disk cache before it embeds them."""

    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self.encoder = Encoder(weights, world.frozen_precision).to(world.device)
        self._weights, self._images, self._world, self._settings = weights, images, world, settings

    def write(self, rows: np.ndarray, into: np.ndarray, places: np.ndarray) -> None:
        # A user's module is never cached, because the digest of its weights misses its code.
        if self._weights.is_custom or not self._settings.may_cache:
            _scatter(self._embed(rows), into, places)
            return
        keys, width = image_keys(self._images, rows), self.encoder.num_features
        with CacheEntry("features", self._key, self._settings.cache_gb) as entry:
            cache = FeatureCache(entry.path, width)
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
        inputs = partial(self._images.plain, device=self._world.device)
        batches = in_batches(rows, self.encoder.batch_size)
        for features in outputs_in_order(self.encoder.infer, inputs, batches, self._world):
            yield check_finite(features, self._weights.origin)


@contextmanager
def inference_world(device_name: str, precision: str) -> Iterator[World]:
    """Sets up the device, the process group and the precision for running frozen encoders."""
    device = choose_device(device_name)
    chosen = choose_frozen_precision(precision, device)
    if precision == "auto":
        notice(f"features are computed in {chosen}; the setting precision changes that")
    with joined(device) as world:
        yield replace(world, frozen_precision=chosen)


def map_batches(
    function: Callable[[Batch], Output],
    load: Callable[[list[np.ndarray]], Generator[Batch, None, None]],
    batches: list[np.ndarray],
    world: World,
) -> Iterator[Output]:
    """Loads batches of rows and applies a function to each, dividing them among the processes.

    Every process must exhaust this iterator. Rank 0 gets all outputs, in order.
    """
    with closing(load(batches[world.rank :: world.size])) as loaded:
        for _ in range(0, len(batches), world.size):
            batch = next(loaded, None)
            output = None if batch is None else function(batch)
            yield from (each for each in world.collect(output) if each is not None)


@torch.no_grad()
def outputs_in_order(
    network: Callable[[Tensor], Tensor],
    load: Callable[[list[np.ndarray]], Generator[Tensor, None, None]],
    batches: list[np.ndarray],
    world: World,
) -> Iterator[Tensor]:
    """`map_batches` for a network, with a progress bar. The outputs are float32, on the CPU."""
    with Progress("embedding", len(batches)) as progress:
        for output in map_batches(lambda x: network(x).float().cpu(), load, batches, world):
            yield output
            progress.advance(1)


def small_pixels(inputs: Tensor) -> Tensor:
    """Average-pools images [N, C, H, W] to a few thousand values each, and flattens them."""
    height, width = inputs.shape[2:]
    shrink = min(1, _PIXEL_SIDE / max(height, width), (_PIXEL_VALUES / inputs[0].numel()) ** 0.5)
    size = max(1, int(height * shrink + 1e-6)), max(1, int(width * shrink + 1e-6))
    return F.adaptive_avg_pool2d(inputs.cpu(), size).flatten(1)


def _scratch(rows: int, width: int) -> np.ndarray:
    """A zero matrix in a sparse temporary file, which is deleted with the last view of it."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _scatter(batches: Iterable[Tensor], into: np.ndarray, places: np.ndarray) -> None:
    done = 0
    for batch in batches:
        into[places[done : done + len(batch)]] = batch.numpy()
        done += len(batch)

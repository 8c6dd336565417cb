"""Runs a frozen encoder over images, and keeps the result."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.feature_cache import ROWS_A_PIECE, FeatureCache, image_keys
from feature_eval._shared.settings import FrozenSettings
from simclr._config.dataset import DatasetSettings
from simclr._console import Progress, notice
from simclr._data.cache import CacheEntry
from simclr._data.image_set import ImageSet, in_batches
from simclr._engine.devices import choose_device, choose_frozen_precision
from simclr._engine.distributed import World, joined
from simclr._errors import UserError
from simclr._fingerprints import fingerprint
from simclr._models.ensemble import side_by_side
from simclr._models.frozen import Frozen
from simclr._models.weights import Weights

Inputs = Callable[[Iterable[np.ndarray]], Generator[Tensor, None, None]]
_VERSION = 2  # raise it whenever the same weights and images give other features or baselines


@contextmanager
def world_for(settings: FrozenSettings) -> Iterator[World]:
    device, wanted = choose_device(settings.device), settings.precision
    precision = choose_frozen_precision(wanted, device)
    if wanted == "auto":
        notice(f"features are computed in {precision}; the setting precision changes that")
    with joined(device) as world:
        yield replace(world, frozen_precision=precision)


def cache_key(*parts: Any) -> str:
    """Unlike a fingerprint, it may change from release to release."""
    arrays = (part if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return fingerprint(_VERSION, *arrays)


def data_key(images: ImageSet, rows: np.ndarray) -> str:
    sizes = images.store.facts["size"][rows]  # an array's digest does not cover its shape
    return cache_key(images.fingerprint(rows), sizes, images.preprocessing, images.store.spec)


@torch.no_grad()
def outputs_in_order(
    network: Callable[[Tensor], Tensor], inputs: Inputs, batches: list[np.ndarray], world: World
) -> Iterator[Tensor]:
    """The processes take the batches in turn. The lead gets every result, and the others none."""
    own = batches[world.rank :: world.size]
    with closing(inputs(own)) as loaded, Progress("embedding", len(batches)) as progress:
        for _ in range(0, len(batches), world.size):
            batch = next(loaded, None)
            result = None if batch is None else network(batch).float().cpu()
            yield from (part for part in world.collect(result) if part is not None)
            progress.advance(world.size)


class Extractor:
    """Every process of a job calls it, and only the lead gets rows."""

    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self._world, self._is_joined = world, bool(weights.parts)
        self._members = [
            _Member(each, images.seen_as(each.preprocessing, settings), world, settings)
            for each in weights.members()
        ]
        self.widths = tuple(member.width for member in self._members)

    def seconds_an_image(self) -> float:
        """As timed now, for an image that is not in the cache."""
        return sum(member.frozen.seconds_an_image() for member in self._members)

    def __call__(self, rows: np.ndarray) -> Tensor:
        """[N, D], memory-mapped."""
        if not len(rows):
            return torch.empty(0, sum(self.widths))
        parts = [member(rows) for member in self._members]
        if not self._is_joined:
            return parts[0]
        pieces = zip(*(part.split(ROWS_A_PIECE) for part in parts), strict=True)
        return _in_scratch(map(side_by_side, pieces), (len(rows), sum(self.widths)), self._world)


class _Member:
    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self._is_cached = settings.may_cache and not weights.is_custom  # no digest covers its code
        self.frozen = Frozen(weights, world.device, world.frozen_precision, self._is_cached)
        self._images, self._world, self._limit = images, world, settings.cache_gb
        self._origin, self.width = weights.origin, self.frozen.width
        self._digests: dict[int, str] = {}

    def __call__(self, rows: np.ndarray) -> Tensor:
        world, shape = self._world, (len(rows), self.width)
        if not self._is_cached:
            return _in_scratch((features[0] for features in self._embed(rows)), shape, world)
        keys = image_keys(self._images, rows)
        with ExitStack() as held:
            own = held.enter_context(self._entry(self.frozen.weights))
            cache = FeatureCache(own.path, self.width)
            if len(missing := world.lead(lambda: np.flatnonzero(~cache.has(keys)))):
                entries = [own, *(held.enter_context(self._entry(w)) for w in self.frozen.others)]
                own.make_room(4 * len(missing) * self.width * len(entries))
                self._fill(entries, rows[missing], keys[missing])
            if not world.is_lead:
                return torch.empty(0, self.width)
            cache.read_into(result := _scratch(shape), keys)
            return torch.from_numpy(result)

    def _entry(self, weights: Weights) -> CacheEntry:
        if id(weights) not in self._digests:
            self._digests[id(weights)] = weights.digest()
        images, world = self._images, self._world
        how = images.preprocessing, images.store.spec, world.device.type, world.frozen_precision
        name = cache_key(self._digests[id(weights)], *how)
        return CacheEntry("features", name, self._limit)

    def _fill(self, entries: list[CacheEntry], rows: np.ndarray, keys: np.ndarray) -> None:
        caches, done = [FeatureCache(entry.path, self.width) for entry in entries], 0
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
            if not features[0].isfinite().all():
                raise UserError(
                    f"{self._origin} gives features that are not finite. Check "
                    "dataset.mean, dataset.std and the value ranges, or use an earlier checkpoint."
                )
            yield features


def _scratch(shape: tuple[int, int]) -> np.ndarray:
    """On disk, and gone with its last view."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def _in_scratch(pieces: Iterator[Tensor], shape: tuple[int, int], world: World) -> Tensor:
    result, done = torch.from_numpy(_scratch(shape)), 0
    for piece in pieces:
        result[done : done + len(piece)] = piece
        done += len(piece)
    return result[: done * world.is_lead]

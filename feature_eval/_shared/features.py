"""Runs a frozen encoder over images, and keeps the result."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simclr._interface.commands import Progress, UserError, atomic
from simclr._interface.data import CacheEntry, ImageSet, in_batches
from simclr._interface.encoders import Encoder, Weights, batch_for, fingerprint
from simclr._interface.settings import DatasetSettings
from simclr._interface.training import World

Inputs = Callable[[Iterable[np.ndarray]], Generator[Tensor, None, None]]
_VERSION = 1  # raise it whenever the same weights and images give other features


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
    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self._encoder, self._origin = Encoder(weights).to(world.device), weights.origin
        self._digest, self._images, self._world = weights.digest(), images, world
        # No digest covers a caller's code.
        self._cache_gb = settings.cache_gb if settings.may_cache and weights.module is None else 0

    def stream(self, rows: np.ndarray) -> Iterator[Tensor]:
        images, device = self._images, self._world.device
        batches = in_batches(rows, batch_for(images.preprocessing.input_shape, device))
        inputs = partial(images.plain, device=device)
        for features in outputs_in_order(self._encoder, inputs, batches, self._world):
            if not features.isfinite().all():
                raise UserError(
                    f"{self._origin} gives features that are not finite. Check dataset.mean, "
                    "dataset.std and the value ranges, or use an earlier checkpoint."
                )
            yield features

    def __call__(self, rows: np.ndarray) -> Tensor:
        """[N, D], memory-mapped. Every process must call this, and only the lead gets rows."""
        if not len(rows):
            return torch.empty(0, self._encoder.num_features)
        if not self._cache_gb:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                return self._in_file(rows, Path(scratch, "features"), None)
        name = cache_key(self._digest, data_key(self._images, rows), self._world.device.type)
        with CacheEntry("features", f"{name}.f32", self._cache_gb) as entry:
            return self._in_file(rows, entry.path, entry)

    def _in_file(self, rows: np.ndarray, path: Path, entry: CacheEntry | None) -> Tensor:
        shape = (len(rows), self._encoder.num_features)
        size = 4 * shape[0] * shape[1]
        if not self._world.lead(lambda: path.is_file() and path.stat().st_size == size):
            if entry:
                entry.make_room(size)
            self._write(rows, path)
        if not self._world.is_lead:
            return torch.empty(0, shape[1])
        mapped = np.memmap(path, np.float32, "c", shape=shape)
        if entry:
            entry.hold_for(mapped)
        return torch.from_numpy(mapped)

    def _write(self, rows: np.ndarray, path: Path) -> None:
        if not self._world.is_lead:
            list(self.stream(rows))
            return
        with atomic(path) as draft, draft.open("wb") as file:
            file.writelines(features.numpy().tobytes() for features in self.stream(rows))

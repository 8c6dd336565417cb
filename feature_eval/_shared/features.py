"""Runs a frozen encoder over images, and keeps the result."""

import math
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simclr._interface.commands import Progress, UserError, atomic
from simclr._interface.data import CacheEntry, ImageSet, in_batches
from simclr._interface.encoders import Encoder, Weights, batch_for, fingerprint, side_by_side
from simclr._interface.settings import DatasetSettings
from simclr._interface.training import World

Inputs = Callable[[Iterable[np.ndarray]], Generator[Tensor, None, None]]
_VERSION = 2  # raise it whenever the same weights and images give other features or baselines
_ROWS_A_PIECE = 4096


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
        self._world = world
        self._members = [
            _Member(each, images.seen_as(each.preprocessing, settings), world, settings)
            for each in weights.members()
        ]
        self.widths = tuple(member.width for member in self._members)

    def __call__(self, rows: np.ndarray) -> Tensor:
        """[N, D], memory-mapped."""
        if not len(rows):
            return torch.empty(0, sum(self.widths))
        parts = [member(rows) for member in self._members]
        if len(parts) == 1:
            return parts[0]
        pieces = zip(*(part.split(_ROWS_A_PIECE) for part in parts), strict=True)
        return _in_scratch(map(side_by_side, pieces), (len(rows), sum(self.widths)), self._world)


class _Member:
    def __init__(
        self, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self._encoder, self._weights = Encoder(weights).to(world.device), weights
        self._images, self._world, self._settings = images, world, settings
        self.width = self._encoder.num_features

    def __call__(self, rows: np.ndarray) -> Tensor:
        world, shape = self._world, (len(rows), self.width)
        if not self._settings.may_cache or self._weights.is_callers:  # no digest covers its code
            return _in_scratch(self._embed(rows), shape, world)
        name = cache_key(self._digest, data_key(self._images, rows), world.device.type)
        with CacheEntry("features", f"{name}.f32", self._settings.cache_gb) as entry:
            path, size = entry.path, 4 * math.prod(shape)
            if not world.lead(lambda: path.is_file() and path.stat().st_size == size):
                entry.make_room(size)
                _write(self._embed(rows), path, world)
            if not world.is_lead:
                return torch.empty(0, self.width)
            entry.hold_for(mapped := np.memmap(path, np.float32, "c", shape=shape))
            return torch.from_numpy(mapped)

    @cached_property
    def _digest(self) -> str:
        return self._weights.digest()

    def _embed(self, rows: np.ndarray) -> Iterator[Tensor]:
        images, device = self._images, self._world.device
        batches = in_batches(rows, batch_for(images.preprocessing.input_shape, device))
        inputs = partial(images.plain, device=device)
        for features in outputs_in_order(self._encoder, inputs, batches, self._world):
            if not features.isfinite().all():
                raise UserError(
                    f"{self._weights.origin} gives features that are not finite. Check "
                    "dataset.mean, dataset.std and the value ranges, or use an earlier checkpoint."
                )
            yield features


def _in_scratch(pieces: Iterator[Tensor], shape: tuple[int, int], world: World) -> Tensor:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _write(pieces, path := Path(scratch, "features"), world)
        if not world.is_lead:
            return torch.empty(0, shape[1])
        return torch.from_numpy(np.memmap(path, np.float32, "c", shape=shape))


def _write(pieces: Iterator[Tensor], path: Path, world: World) -> None:
    if not world.is_lead:
        list(pieces)
        return
    with atomic(path) as draft, draft.open("wb") as file:
        file.writelines(piece.numpy().tobytes() for piece in pieces)

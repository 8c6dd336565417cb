"""Streams a source through a classifier's encoders, decoding each image once and keeping none."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr._config.dataset import DatasetSettings
from simclr._config.fields import or_else
from simclr._console import Progress, counted, some, warn
from simclr._data.auto_preprocessing import note_losses
from simclr._data.cache import Decoder, NothingReadableError
from simclr._data.image_set import in_batches
from simclr._data.preprocessing import DecodeSpec, Preprocessing
from simclr._data.ranges import check_images
from simclr._data.sources.catalog import Catalog
from simclr._data.statistics import sample_facts
from simclr._data.workers import Chunk, chunk_rows, decode_chunks, workers_for
from simclr._engine.distributed import World
from simclr._models.encoder import network_input
from simclr._models.ensemble import join_features
from simclr._models.frozen import FrozenEncoder
from simclr._models.weights import Weights
from simclr._processes import usable_cores

_CHECKED_AT_ONCE = 4096  # images whose values are held against the encoder's range


class Piece(NamedTuple):
    """Some rows that follow one another."""

    rows: np.ndarray
    is_readable: np.ndarray
    features: Tensor  # of the readable ones


def stream(
    weights: Weights, catalog: Catalog, first_row: int, settings: DatasetSettings, world: World
) -> Iterator[Piece]:
    """The rows from `first_row` on, in order. Every process calls it, and the lead gets them."""
    members, count = weights.members(), len(catalog.names)
    encoders = [
        FrozenEncoder(each, world.device, world.frozen_precision, False) for each in members
    ]
    specs = [replace(DecodeSpec.of(each.preprocessing), digest_pixels=False) for each in members]
    batches = in_batches(np.arange(first_row, count), min(map(chunk_rows, specs)))
    workers = workers_for(count - first_row, or_else(settings.num_workers, min(16, usable_cores())))
    checks = [_Checks(catalog, each.preprocessing) for each in members]
    decoder, errors = Decoder(catalog, specs[0], 0, settings.max_unreadable), dict[int, str]()
    with ExitStack() as stack:
        own = batches[world.rank :: world.size]
        decoded = [
            stack.enter_context(closing(decode_chunks(catalog.reader, spec, own, workers, False)))
            for spec in specs
        ]
        progress = stack.enter_context(Progress("predicting", count, first_row))
        for _ in range(0, len(batches), world.size):
            chunks = [chunk for each in decoded if (chunk := next(each, None))]
            piece = _embedded(chunks, encoders, bool(weights.parts), world) if chunks else None
            found = world.collect(
                piece and (piece, [each._replace(values=None) for each in chunks])
            )
            for piece, its_chunks in filter(None, found):
                for check, chunk in zip(checks, its_chunks, strict=True):
                    check.add(chunk.facts[piece.is_readable])
                    try:
                        decoder.note_errors(chunk.errors, errors)
                    except NothingReadableError as error:  # each still gets its row
                        warn(str(error))
                progress.advance(len(piece.rows))
                yield piece
    for check in checks:
        check.finish()
    if 0 < len(errors) < count:
        listed = [f"{catalog.names[row]} ({why})" for row, why in sorted(errors.items())]
        warn(f"could not read {counted(len(listed), 'image')}: {some(listed, 10)}")


@torch.no_grad()
def _embedded(
    chunks: list[Chunk], encoders: list[FrozenEncoder], is_joined: bool, world: World
) -> Piece:
    is_readable = np.all([chunk.facts["bands"] > 0 for chunk in chunks], axis=0)
    parts = []
    for chunk, encoder in zip(chunks, encoders, strict=True):
        features = [torch.empty(0, encoder.width)]
        for places in in_batches(np.flatnonzero(is_readable), encoder.batch_size):
            inputs = network_input(chunk, places, encoder.weights.preprocessing)
            features.append(encoder.checked(encoder(inputs.to(world.device))[0].float().cpu()))
        parts.append(torch.cat(features))
    joined = join_features(parts) if is_joined else parts[0]
    return Piece(chunks[0].rows, is_readable, joined)


class _Checks:
    """Refuses images whose values an encoder would get wrong, going by a sample of all so far."""

    def __init__(self, catalog: Catalog, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._new = preprocessing, list[np.ndarray]()
        self._kept = sample_facts(catalog, preprocessing)
        if len(catalog.names) <= _CHECKED_AT_ONCE:
            self._kept = self._kept[:0]
        self._check()

    def add(self, facts: np.ndarray) -> None:
        self._new.append(facts)
        if sum(map(len, self._new)) >= _CHECKED_AT_ONCE:
            self._check()
            self._kept = self._kept[::2].copy()

    def finish(self) -> None:
        self._check()
        if len(self._kept):
            note_losses(self._kept, self._preprocessing)

    def _check(self) -> None:
        self._kept, self._new = np.concatenate([self._kept, *self._new]), []
        check_images(self._kept[self._kept["bands"] > 0], self._preprocessing)

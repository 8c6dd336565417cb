"""Streams a source through a classifier's encoders, decoding each image once and keeping none."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.auto_preprocessing import note_losses
from simclr.data.cache import Decoder, NothingReadableError
from simclr.data.image_set import in_batches
from simclr.data.ranges import check_images
from simclr.data.statistics import sample_facts
from simclr.data.workers import Chunk, chunk_rows, decode_chunks, workers_for
from simclr.engine.distributed import World
from simclr.io.console import Progress, pluralize, some, warn
from simclr.io.processes import usable_cores
from simclr.manifest import Manifest
from simclr.models.encoder import network_input
from simclr.models.frozen import FrozenEncoder
from simclr.models.joined import join_features
from simclr.models.weights import Weights
from simclr.preprocessing import DecodeSpec, Preprocessing

_CHECKED_AT_ONCE = 4096  # images whose values are held against the encoder's range


class Piece(NamedTuple):
    """Some rows that follow one another."""

    rows: np.ndarray
    is_readable: np.ndarray
    features: Tensor  # of the readable ones


def stream(
    weights: Weights, manifest: Manifest, first_row: int, settings: DatasetSettings, world: World
) -> Iterator[Piece]:
    """The rows from `first_row` on, in order. Every process calls it, and the lead gets them."""
    members, count = weights.members(), len(manifest.names)
    encoders = [
        FrozenEncoder(each, world.device, world.frozen_precision, False) for each in members
    ]
    specs = [replace(DecodeSpec.of(each.preprocessing), digest_pixels=False) for each in members]
    batches = in_batches(np.arange(first_row, count), min(map(chunk_rows, specs)))
    workers = workers_for(count - first_row, if_auto(settings.num_workers, min(16, usable_cores())))
    checks = [_Checks(manifest, each.preprocessing) for each in members]
    decoder, errors = Decoder(manifest, specs[0], 0, settings.max_unreadable), dict[int, str]()
    with ExitStack() as stack:
        own = batches[world.rank :: world.size]
        decoded = [
            stack.enter_context(closing(decode_chunks(manifest.reader, spec, own, workers, False)))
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
        listed = [f"{manifest.names[row]} ({why})" for row, why in sorted(errors.items())]
        warn(f"could not read {pluralize(len(listed), 'image')}: {some(listed, 10)}")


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

    def __init__(self, manifest: Manifest, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._new = preprocessing, list[np.ndarray]()
        self._kept = sample_facts(manifest, preprocessing)
        if len(manifest.names) <= _CHECKED_AT_ONCE:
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

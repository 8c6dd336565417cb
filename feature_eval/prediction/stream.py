"""Streams images through an encoder: each is decoded once, and none is kept in memory."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from feature_eval.core.features import map_batches
from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.auto_preprocessing import loss_notes
from simclr.data.cache import Decoder, NothingReadableError
from simclr.data.image_set import in_batches
from simclr.data.ranges import check_images
from simclr.data.statistics import sample_facts
from simclr.data.workers import Chunk, chunk_rows, decode_chunks, workers_for
from simclr.engine.distributed import World
from simclr.io.console import Progress, pluralize, print_notes, some, warn
from simclr.io.processes import usable_cores
from simclr.manifest import Manifest
from simclr.models.encoder import Encoder, check_finite, embed_chunks
from simclr.models.weights import Weights
from simclr.preprocessing import Preprocessing

_CHECKED_AT_ONCE = 4096  # images between two checks of the value range


class EmbeddedRows(NamedTuple):
    """Consecutive rows of a manifest."""

    rows: np.ndarray
    is_readable: np.ndarray
    features: Tensor  # of the readable rows


def stream(
    weights: Weights, manifest: Manifest, first_row: int, settings: DatasetSettings, world: World
) -> Iterator[EmbeddedRows]:
    """Embeds the rows from `first_row` on. Every process must call it, and rank 0 gets them."""
    encoder, count = Encoder(weights, world.frozen_precision).to(world.device), len(manifest.names)
    members = [member.preprocessing for member in weights.members()]
    specs = [replace(each.decode_spec(), digest_pixels=False) for each in members]
    workers = workers_for(count - first_row, if_auto(settings.num_workers, min(16, usable_cores())))

    def decode(batches: list[np.ndarray]) -> Generator[tuple[Chunk, ...], None, None]:
        with ExitStack() as stack:
            decoders = (decode_chunks(manifest.reader, x, batches, workers, False) for x in specs)
            yield from zip(*(stack.enter_context(closing(each)) for each in decoders), strict=True)

    def embed(chunks: tuple[Chunk, ...]) -> tuple[EmbeddedRows, list[Chunk]]:
        embedded = EmbeddedRows(chunks[0].rows, *embed_chunks(encoder, chunks))
        check_finite(embedded.features, weights.origin)
        return embedded, [chunk._replace(values=None) for chunk in chunks]

    batches = in_batches(np.arange(first_row, count), min(map(chunk_rows, specs)))
    checks = [_RangeCheck(manifest, each) for each in members]
    decoder, errors = Decoder(manifest, specs[0], 0, settings.max_unreadable), dict[int, str]()
    with Progress("predicting", count, first_row) as progress:
        for embedded, chunks in map_batches(embed, decode, batches, world):
            for check, chunk in zip(checks, chunks, strict=True):
                check.add(chunk.facts[embedded.is_readable])
                try:
                    decoder.note_errors(chunk.errors, errors)
                except NothingReadableError as error:  # not fatal: each image still gets a row
                    warn(str(error))
            progress.advance(len(embedded.rows))
            yield embedded
    for check in checks:
        check.finish()
    if 0 < len(errors) < count:
        listed = [f"{manifest.names[row]} ({why})" for row, why in sorted(errors.items())]
        warn(f"could not read {pluralize(len(listed), 'image')}: {some(listed, 10)}")


class _RangeCheck:
    """Refuses images whose values do not suit the encoder, judging by a running sample."""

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
            print_notes(loss_notes(self._kept, self._preprocessing))

    def _check(self) -> None:
        self._kept, self._new = np.concatenate([self._kept, *self._new]), []
        check_images(self._kept[self._kept["bands"] > 0], self._preprocessing)

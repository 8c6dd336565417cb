"""The command `similar`: each image's nearest images."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.call import Call
from feature_eval.core.features import EncoderFeatures, inference_world
from feature_eval.core.inputs import choose_source, no_labels, open_encoder, open_inputs
from feature_eval.core.output import new_csv
from feature_eval.core.settings import SimilarSettings
from simclr.data.image_set import ImageSet, in_batches
from simclr.ingest.dispatch import with_absolute_paths
from simclr.ingest.unlabeled import file_of
from simclr.io.console import Progress, notice, say
from simclr.io.errors import UserError
from simclr.io.files import write_csv
from simclr.neighbours import nearest
from simclr.training.inputs import DataSource

_QUERIES_AT_ONCE = 4096


def similar(call: Call, query: str | None) -> None:
    settings, out = call.settings(SimilarSettings), new_csv(call.out)
    if query == "":
        raise UserError("--query is empty. Give it the images to look up, or leave it out.")
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, [encoder]).unsplit()
    with inference_world(settings.device, settings.precision) as world:
        inputs = open_inputs([encoder], source, no_labels, world.device)
        weights, data = inputs.encoders[0].weights, inputs.images
        queries, selves = data, np.arange(len(data.splits.train))
        if query:
            asked = DataSource(
                with_absolute_paths(settings.dataset.updated(source=query))
            ).unsplit()
            queries = asked.images(no_labels(asked.manifest()), weights.preprocessing)
            asked.show(queries)
            selves = _places_among(queries, data)
        others = len(data.splits.train) - int((selves >= 0).all())
        if not others:
            raise UserError("the data has one image, which is not its own neighbour. Give more.")
        if others < settings.top_k:
            notice(f"top_k is {settings.top_k}, but an image has only {others:,} others")

        def embed(images: ImageSet) -> Tensor:
            store = EncoderFeatures(weights, images, world, settings.dataset)
            return store.embed(images.splits.train)

        bank = embed(data)
        asking = embed(queries) if query else bank

        def finish() -> None:
            found = _neighbours(asking, bank, selves, settings.top_k, world.device)
            write_csv(out, ["path", "neighbour", "similarity"], _lines(queries, data, *found))

        world.on_rank_zero(finish)
    say(f"Wrote the neighbours of {len(selves):,} images to {out}, the most alike first")


def _places_among(queries: ImageSet, data: ImageSet) -> np.ndarray:
    """Where the data has the very same file, or member of a file, as each query; or else -1."""

    def identities(images: ImageSet) -> Iterator[object]:
        reader, stamps = images.manifest.reader, images.manifest.stamps
        for row in images.splits.train.tolist():
            if file := file_of(reader, row):
                yield os.path.realpath(file)
            else:
                yield object() if stamps is None else int(stamps[row])

    places = {identity: place for place, identity in enumerate(identities(data))}
    return np.array([places.get(identity, -1) for identity in identities(queries)], np.int64)


def _neighbours(
    queries: Tensor, bank: Tensor, selves: np.ndarray, count: int, device: torch.device
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair: the place of the query, that of its neighbour, and their similarity."""
    pairs = []
    with Progress("searching", len(queries)) as progress:
        for asking in in_batches(np.arange(len(queries)), _QUERIES_AT_ONCE):
            found = nearest(queries[torch.from_numpy(asking)].to(device), [bank], count + 1)
            similarities, places = (each.numpy(force=True) for each in found)
            is_other = places != selves[asking, None]
            is_kept = is_other & (is_other.cumsum(axis=1) <= count)
            pairs.append((asking[is_kept.nonzero()[0]], places[is_kept], similarities[is_kept]))
            progress.advance(len(asking))
    own, theirs, similarities = map(np.concatenate, zip(*pairs, strict=True))
    return own, theirs, similarities


def _lines(
    queries: ImageSet, data: ImageSet, own: np.ndarray, theirs: np.ndarray, similarities: np.ndarray
) -> Iterator[list[Any]]:
    names, neighbours = (images.names(images.splits.train) for images in (queries, data))
    rounded = similarities.astype(np.float64).clip(-1, 1).round(6)
    for pair in np.argsort(-rounded, kind="stable"):
        yield [names[own[pair]], neighbours[theirs[pair]], float(rounded[pair])]

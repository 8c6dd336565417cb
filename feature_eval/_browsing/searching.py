"""The similar command."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._browsing.out_file import new_csv
from feature_eval._browsing.settings import SimilarSettings
from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor, world_for
from feature_eval._shared.opening import choose_source, open_origin, sized
from simclr._console import Progress, notice, say
from simclr._data.image_set import ImageSet, in_batches
from simclr._data.sources.catalog import Catalog
from simclr._data.sources.dispatch import with_absolute_paths
from simclr._data.sources.unlabeled import file_of
from simclr._errors import UserError
from simclr._files import write_csv
from simclr._inputs import DataSource
from simclr._monitor.knn import nearest

_QUERIES_AT_ONCE = 4096


def list_similar(call: Call, query: str | None) -> None:
    settings, out = call.settings(SimilarSettings), new_csv(call)
    if query == "":
        raise UserError("--query is empty. Give it the images to look up, or leave it out.")
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    sources = [choose_source(call, settings.dataset, origin).unsplit()]
    if query:
        sources.append(
            DataSource(with_absolute_paths(settings.dataset.updated(source=query))).unsplit()
        )
    catalogs = list(map(_images_alone, sources))
    with world_for(settings) as world:
        weights = sized(origin, sources[0], catalogs[0], None, world.device).weights
        opened = []
        for source, catalog in zip(sources, catalogs, strict=True):
            opened.append(source.images(catalog, weights.preprocessing))
            source.show(opened[-1])
        data, queries = opened[0], opened[-1]
        selves = _places_among(queries, data) if query else np.arange(len(data.splits.train))
        others = len(data.splits.train) - int((selves >= 0).all())
        if not others:
            raise UserError("the data has one image, which is not its own neighbour. Give more.")
        if others < settings.top_k:
            notice(f"top_k is {settings.top_k}, but an image has only {others:,} others")
        features = [
            Extractor(weights, images, world, settings.dataset)(images.splits.train)
            for images in opened
        ]

        def finish() -> None:
            found = _neighbours(features[-1], features[0], selves, settings.top_k, world.device)
            write_csv(out, ["path", "neighbour", "similarity"], _lines(queries, data, *found))

        world.lead(finish)
    say(f"Wrote the neighbours of {len(selves):,} images to {out}, the most alike first")


def _images_alone(source: DataSource) -> Catalog:
    catalog = source.catalog()
    return replace(catalog, labels=None, targets=None, label_sets=None, splits=None, groups=None)


def _places_among(queries: ImageSet, data: ImageSet) -> np.ndarray:
    """Where the data has the very same file, or member of a file, as each query; or else -1."""

    def identities(images: ImageSet) -> Iterator[object]:
        reader, stamps = images.catalog.reader, images.catalog.stamps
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

"""The predict command."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._groups.members import Members, members_of
from feature_eval._groups.pooling import Votes, note_other_level
from feature_eval._shared.call import Call
from feature_eval._shared.feature_files import place_columns
from feature_eval._shared.features import Extractor, world_for
from feature_eval._shared.heads import read_head
from feature_eval._shared.opening import choose_source, open_origin, sized
from feature_eval._shared.settings import PredictSettings
from feature_eval._tasks import Task
from simclr._console import say
from simclr._data.image_set import ImageSet, in_batches
from simclr._errors import UserError
from simclr._files import refuse_existing, write_csv
from simclr._slides.maps import Maps

_ROWS_AT_ONCE, _BATCH = 50_000, 1024
Table = tuple[list[str], Iterator[list[Any]]]  # the header, then the lines


def predict(call: Call) -> None:
    settings, out = call.settings(PredictSettings), call.out
    if out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    refuse_existing(out)
    head, by_group = read_head(str(call.ckpts[0])), settings.level == "group"
    head.task.prediction_header(settings.top_k, settings.all_scores)  # refuses before any work
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, origin).unsplit()
    with world_for(settings) as world:
        catalog = replace(source.catalog(), labels=None, targets=None, label_sets=None, splits=None)
        if by_group:
            members_of(catalog.groups, np.arange(len(catalog.names)), "level=group")
        maps = None
        if settings.maps:
            folder, slides = Path(settings.maps).expanduser(), catalog.slides or catalog.groups
            maps = Maps(source.settings.source, folder, slides, catalog.positions)
        note_other_level(head, by_group)
        origin = sized(origin, source, catalog, head, world.device)
        images = source.images(catalog, origin.weights.preprocessing)
        source.show(images)
        rows = images.splits.train
        groups, positions = _places(images, rows)
        extract = Extractor(origin.weights, images, world, settings.dataset.updated(cache=False))
        features = (
            batch
            for piece in in_batches(rows, _ROWS_AT_ONCE)
            for batch in extract(piece).split(_BATCH)
        )
        if not world.is_lead:
            list(features)
            return
        attends = head.pooling is not None and head.pooling.any() and groups and all(groups)
        # Otherwise the lines are written as they come, however many there are.
        votes = Votes.of(head, features) if by_group or maps or attends else None
        if votes and by_group:
            members = members_of(groups, np.arange(len(rows)), "level=group")
            write_csv(out, *_of_groups(votes, members, settings))
            say(f"Wrote predictions for {len(members):,} groups to {out}")
        else:
            outputs = votes.outputs.split(_BATCH) if votes else map(head, features)
            keys, places = {"path": images.names(rows)}, place_columns(groups, positions)
            if votes and attends:
                members = members_of(groups, np.arange(len(rows)), "attention")
                places["attention"] = votes.attention(members.values()).round(4).tolist()
            write_csv(out, *_table(keys, head.task, outputs, settings, places))
            say(f"Wrote {len(rows):,} predictions to {out}")
        if votes and maps:
            scores = head.task.shown(votes.outputs).numpy()
            files = maps.write(rows, scores, head.task.classes, head.task.name == "multilabel")
            say(f"Wrote {len(files):,} maps to {settings.maps}")


def _places(images: ImageSet, rows: np.ndarray) -> tuple[list[str] | None, np.ndarray | None]:
    groups, positions = images.catalog.groups, images.catalog.positions
    return (
        [groups[row] for row in rows.tolist()] if groups else None,
        None if positions is None else positions[rows],
    )


def _of_groups(votes: Votes, members: Members, settings: PredictSettings) -> Table:
    task = votes.head.task
    extras: dict[str, Iterable[Any]] = {"images": map(len, members.values())}
    if votes.relevance is None:  # a mean hides a small lesion, and its share of the slide shows it
        is_given = task.shown(votes.outputs).numpy() > 0.5
        shares = np.stack([is_given[rows].mean(axis=0) for rows in members.values()]).round(6)
        extras |= {f"share_{name}": shares[:, at].tolist() for at, name in enumerate(task.classes)}
    return _table({"group": members}, task, [votes.pooled(members.values())], settings, extras)


def _table(
    before: Mapping[str, Iterable[Any]],
    task: Task,
    outputs: Iterable[Tensor],
    settings: PredictSettings,
    after: dict[str, Iterable[Any]],
) -> Table:
    columns = settings.top_k, settings.all_scores
    cells = (line for batch in outputs for line in task.predictions(batch, *columns))
    lines = zip(*before.values(), cells, *after.values(), strict=True)
    header = [*before, *task.prediction_header(*columns), *after]
    return header, ([key, *line, *rest] for key, line, *rest in lines)

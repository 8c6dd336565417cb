"""The command `predict`: a Classifier over any source, into a CSV file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feature_eval._call import Call
from feature_eval._classifier import Classifier, status, with_gaps
from feature_eval._feature_files import place_columns
from feature_eval._features import EncoderFeatures, frozen_world
from feature_eval._groups import members_of, note_other_level
from feature_eval._head import Head, TileScores
from feature_eval._inputs import choose_source, no_labels, open_inputs
from feature_eval._settings import PredictSettings
from feature_eval._tasks.task import Columns, Task
from simclr._console import say, warn
from simclr._data.cache import NothingReadableError
from simclr._data.image_set import in_batches
from simclr._data.sources.catalog import Catalog
from simclr._errors import UserError
from simclr._files import refuse_existing, write_csv
from simclr._inputs import EncoderSource
from simclr._slides.maps import Maps

_EMBEDDED_AT_ONCE, _BATCH = 50_000, 1024


def predict(call: Call) -> None:
    settings, out = call.settings(PredictSettings), call.out
    if out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    refuse_existing(out)
    classifier = Classifier.load(str(call.ckpts[0]), settings.dataset)
    head, maps = classifier.head, None
    _answers(head.task, torch.empty(0, head.task.width), settings)  # refuses before any work
    note_other_level(head, settings.by_group)
    encoder = EncoderSource(head.name, classifier.weights, None)
    source = choose_source(call, settings.dataset, [encoder]).unsplit()
    if "dataset.max_unreadable" not in call.layer:  # each gets a row that says so
        source = replace(source, settings=source.settings.updated(max_unreadable=1))

    listed: Catalog

    def checked(catalog: Catalog) -> Catalog:
        nonlocal maps, listed
        listed = catalog
        if settings.by_group:
            members_of(catalog.bags, np.arange(len(catalog.names)), "level=group")
        if settings.maps:
            folder = Path(settings.maps).expanduser()
            maps = Maps(
                source.settings.source, folder, catalog.slides or catalog.groups, catalog.positions
            )
        return no_labels(catalog)

    with frozen_world(settings.device, settings.precision) as world:
        try:
            inputs = open_inputs([encoder], source, checked, world.device, may_adapt_input=False)
        except NothingReadableError as error:
            warn(str(error))
            world.lead(lambda: _write_as_unreadable(out, head, listed, settings))
            return
        catalog, rows = inputs.images.catalog, inputs.images.splits.train
        uncached = settings.dataset.updated(cache=False)
        store = EncoderFeatures(inputs.encoders[0].weights, inputs.images, world, uncached)
        pieces = map(store.embed, in_batches(rows, _EMBEDDED_AT_ONCE))
        features = (batch for piece in pieces for batch in piece.split(_BATCH))
        if not world.is_lead:
            list(map(len, pieces))
            return
        attends = _has_attention(head, catalog)
        # Otherwise the lines are written as they come, however many there are.
        scores = TileScores.of(head, features) if settings.by_group or maps or attends else None
        if scores and settings.by_group:
            _write(out, [table := _group_table(scores, catalog, rows, settings)])
            say(f"Wrote predictions for {len(table['group']):,} groups to {out}")
        else:
            outputs = scores.outputs.split(_BATCH) if scores else map(head, features)
            attention = None
            if scores and attends:
                attention = scores.attention(_places_by_group(catalog, rows).values())
            _write(out, _image_tables(head.task, outputs, attention, catalog, rows, settings))
            say(f"Wrote {len(rows):,} predictions to {out}")
        if scores and maps:
            values = head.task.activate(scores.outputs).numpy()
            files = maps.write(rows, values, head.task.classes, head.task.name == "multilabel")
            say(f"Wrote {len(files):,} maps to {settings.maps}")


def _write_as_unreadable(
    out: Path, head: Head, catalog: Catalog, settings: PredictSettings
) -> None:
    none, scores = np.arange(0), TileScores.of(head, [torch.empty(0, head.weight.shape[1])])
    if settings.by_group:
        _write(out, [_group_table(scores, catalog, none, settings)])
    else:
        attention = none if _has_attention(head, catalog) else None
        _write(out, _image_tables(head.task, [scores.outputs], attention, catalog, none, settings))
    say(f"Wrote {out}, in which every row is unreadable")


def _image_tables(
    task: Task,
    outputs: Iterable[Tensor],
    attention: np.ndarray | None,
    catalog: Catalog,
    readable: np.ndarray,
    settings: PredictSettings,
) -> Iterator[Columns]:
    """A table for each batch of outputs, with the unreadable images among and after them."""
    bags, done, first = catalog.bags, 0, 0
    for batch in outputs:
        places, done = slice(done, done + len(batch)), done + len(batch)
        end = readable[done] if done < len(readable) else len(catalog.names)
        is_readable, rows = np.isin(np.arange(first, end), readable[places]), slice(first, end)
        positions = None if catalog.positions is None else catalog.positions[rows]
        shares = {} if attention is None else {"attention": attention[places].round(4).tolist()}
        yield {
            "path": catalog.names[rows],
            **with_gaps(_answers(task, batch, settings), is_readable),
            **place_columns(bags[rows] if bags else None, positions),
            **with_gaps(shares, is_readable),
            **status(is_readable),
        }
        first = end


def _group_table(
    scores: TileScores, catalog: Catalog, readable: np.ndarray, settings: PredictSettings
) -> Columns:
    task, members = scores.task, _places_by_group(catalog, readable)
    places = [each for each in members.values() if len(each)]
    pooled = scores.pooled(places) if places else scores.outputs
    columns = _answers(task, pooled, settings) | {"images": list(map(len, places))}
    if scores.attention_logits is None:  # a mean hides a small lesion, and its share shows it
        is_said = task.activate(scores.outputs).numpy() > 0.5
        shares = np.reshape([is_said[each].mean(axis=0) for each in places], pooled.shape).round(6)
        columns |= {f"share_{name}": shares[:, at].tolist() for at, name in enumerate(task.classes)}
    is_readable = np.array([len(each) > 0 for each in members.values()])
    return {"group": list(members), **with_gaps(columns, is_readable), **status(is_readable)}


def _answers(task: Task, outputs: Tensor, settings: PredictSettings) -> Columns:
    return task.columns(outputs, settings.top_k, settings.all_scores)


def _has_attention(head: Head, catalog: Catalog) -> bool:
    return head.query is not None and bool(head.query.any()) and all(catalog.bags or [""])


def _places_by_group(catalog: Catalog, readable: np.ndarray) -> dict[str, np.ndarray]:
    """The places of each group's images among the readable ones."""
    place = np.full(len(catalog.names), -1)
    place[readable] = np.arange(len(readable))
    members = members_of(catalog.bags, np.arange(len(place)), "level=group")
    return {name: place[rows][place[rows] >= 0] for name, rows in members.items()}


def _write(out: Path, tables: Iterable[Columns]) -> None:
    first = next(remaining := iter(tables))
    lines = (
        line for each in chain([first], remaining) for line in zip(*each.values(), strict=True)
    )
    write_csv(out, list(first), lines)

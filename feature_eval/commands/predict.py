"""The command `predict`: a Classifier over any source, into a CSV file."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier, status_columns, with_gaps
from feature_eval.core.feature_files import place_columns
from feature_eval.core.features import inference_world
from feature_eval.core.groups import members_of, note_other_level
from feature_eval.core.head import TileScores
from feature_eval.core.inputs import choose_source
from feature_eval.core.settings import PredictSettings
from feature_eval.core.tasks.task import Columns
from feature_eval.prediction.growing_csv import GrowingCsv
from feature_eval.prediction.stream import EmbeddedRows, stream
from simclr.engine.distributed import World
from simclr.io.console import notice, pluralize, say
from simclr.io.errors import UserError
from simclr.io.files import atomic, refuse_existing, write_csv
from simclr.io.fingerprints import fingerprint
from simclr.manifest import Manifest
from simclr.slides.maps import Maps
from simclr.training.inputs import EncoderSource

_NOT_IN_ANSWERS: Any = {
    "device": True,
    "dataset": {"num_workers", "cache", "cache_gb", "max_unreadable"},
}


def predict(call: Call) -> None:
    settings, out = call.settings(PredictSettings), call.out
    if out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    refuse_existing(out)
    classifier = Classifier.load(str(call.ckpts[0]), settings.dataset)
    head = classifier.head
    head.task.columns(torch.empty(0, head.task.width), settings.top_k, settings.all_scores)
    note_other_level(head, settings.by_group)
    encoder = EncoderSource(head.name, classifier.weights, None)
    source = choose_source(call, settings.dataset, [encoder]).unsplit()
    dataset = source.settings.updated(more_sources=settings.dataset.more_sources)
    if "dataset.max_unreadable" not in call.layer:  # each gets a row that says so
        dataset = dataset.updated(max_unreadable=1)
    manifest, settings = source.manifest(), settings.updated(dataset=dataset)
    attends = head.query is not None and bool(head.query.any()) and all(manifest.bags or [""])
    with inference_world(settings.device, settings.precision) as world:
        if settings.by_group or settings.maps or attends:
            _predict_at_once(classifier, manifest, out, settings, attends, world)
        else:
            _predict_row_by_row(classifier, manifest, out, settings, world)
    if settings.explain:
        say(f"Heat maps: {settings.explain}")


def _predict_row_by_row(
    classifier: Classifier, manifest: Manifest, out: Path, settings: PredictSettings, world: World
) -> None:
    """Keeps nothing in memory, and goes on where a killed start stopped."""
    if not world.is_rank_zero:
        list(_pieces(classifier, manifest, world.on_rank_zero(int), settings, world))
        return
    with GrowingCsv(out, _key(classifier, manifest, settings)) as table:
        if not table.was_begun:
            _refuse_existing_pictures(manifest, settings)
        if done := world.on_rank_zero(lambda: table.rows_done):
            notice(f"going on after the {pluralize(done, 'row')} that an earlier start wrote")
        for piece in _pieces(classifier, manifest, done, settings, world):
            outputs = classifier.head(piece.features)
            answers = classifier.head.task.columns(outputs, settings.top_k, settings.all_scores)
            novelties = classifier.novelties(piece.features, outputs)
            table.add(_image_table(manifest, piece.rows, piece.is_readable, answers, novelties))
    say(f"Wrote {pluralize(len(manifest.names), 'prediction')} to {out}")


def _predict_at_once(
    classifier: Classifier,
    manifest: Manifest,
    out: Path,
    settings: PredictSettings,
    attends: bool,
    world: World,
) -> None:
    """Keeps each tile's scores, for what needs whole groups: their labels, attention or maps."""
    head, rows, maps = classifier.head, np.arange(len(manifest.names)), None
    members = members_of(manifest.bags, rows, "level=group") if settings.by_group or attends else {}
    world.on_rank_zero(lambda: _refuse_existing_pictures(manifest, settings))
    if settings.maps:
        folder, slides = Path(settings.maps).expanduser(), manifest.slides or manifest.groups
        maps = Maps(settings.dataset.source, folder, slides, manifest.positions)
    is_readable, found = np.zeros(len(rows), bool), [np.empty(0)]

    def features() -> Iterator[torch.Tensor]:
        yield torch.empty(0, head.weight.shape[1])
        for piece in _pieces(classifier, manifest, 0, settings, world):
            is_readable[piece.rows] = piece.is_readable
            found.append(classifier.novelties(piece.features, head(piece.features)))
            yield piece.features

    scores = TileScores.of(head, features())
    if not world.is_rank_zero:
        return
    place, novelties = np.cumsum(is_readable) - 1, np.concatenate(found)
    places = {name: place[each[is_readable[each]]] for name, each in members.items()}
    if settings.by_group:
        table = _group_table(scores, places, novelties, settings)
    else:
        answers = head.task.columns(scores.outputs, settings.top_k, settings.all_scores)
        shares = (
            {"attention": scores.attention(places.values()).round(4).tolist()} if attends else {}
        )
        table = _image_table(manifest, rows, is_readable, answers, novelties, shares)
    write_csv(out, list(table), zip(*table.values(), strict=True))
    count = len(table["status"])
    what = (
        f"predictions for {pluralize(count, 'group')}"
        if settings.by_group
        else pluralize(count, "prediction")
    )
    say(f"Wrote {what} to {out}")
    if maps and is_readable.any():
        values, task = head.task.activate(scores.outputs).numpy(), head.task
        files = maps.write(rows[is_readable], values, task.classes, task.name == "multilabel")
        say(f"Wrote {pluralize(len(files), 'map')} to {settings.maps}")


def _pieces(
    classifier: Classifier,
    manifest: Manifest,
    first_row: int,
    settings: PredictSettings,
    world: World,
) -> Iterable[EmbeddedRows]:
    pieces = stream(classifier.weights, manifest, first_row, settings.dataset, world)
    if not settings.explain:
        return pieces
    return _explained(pieces, classifier, manifest, Path(settings.explain).expanduser())


def _refuse_existing_pictures(manifest: Manifest, settings: PredictSettings) -> None:
    for name in manifest.names if settings.explain else ():
        if (path := _picture_path(Path(str(settings.explain)).expanduser(), name)).exists():
            raise UserError(f"{path} already exists. Set explain to another folder, or remove it.")


def _explained(
    pieces: Iterable[EmbeddedRows], classifier: Classifier, manifest: Manifest, folder: Path
) -> Iterator[EmbeddedRows]:
    from feature_eval.analysis.heat_maps import Explainer

    explainer = Explainer(classifier)
    for piece in pieces:
        for row in piece.rows[piece.is_readable].tolist():
            with atomic(_picture_path(folder, manifest.names[row])) as draft:
                explainer.picture(manifest.reader, row).save(draft, "PNG")
        yield piece


def _picture_path(folder: Path, name: str) -> Path:
    """`folder/NAME.png`. No name leads out of the folder."""
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    parts = ["__" if part == ".." else part for part in path.parts[bool(path.anchor) :]]
    return folder / f"{'/'.join(parts)}.png"


def _key(classifier: Classifier, manifest: Manifest, settings: PredictSettings) -> str:
    """Equal only for starts that would write the same rows."""
    stated = settings.model_dump_json(exclude=_NOT_IN_ANSWERS)
    stamps = [] if manifest.stamps is None else [manifest.stamps]
    return fingerprint(classifier.digest(), stated, "\0".join(manifest.names), *stamps)


def _image_table(
    manifest: Manifest,
    rows: np.ndarray,
    is_readable: np.ndarray,
    answers: Columns,
    novelties: np.ndarray,
    shares: Columns | None = None,
) -> Columns:
    span, bags = slice(rows[0], rows[-1] + 1), manifest.bags
    positions = None if manifest.positions is None else manifest.positions[span]
    return {
        "path": manifest.names[span],
        **with_gaps(answers, is_readable),
        **place_columns(bags[span] if bags else None, positions),
        **with_gaps(shares or {}, is_readable),
        **status_columns(novelties, is_readable),
    }


def _group_table(
    scores: TileScores,
    members: dict[str, np.ndarray],
    novelties: np.ndarray,
    settings: PredictSettings,
) -> Columns:
    task, places = scores.task, [each for each in members.values() if len(each)]
    pooled = scores.pooled(places) if places else scores.outputs
    columns = task.columns(pooled, settings.top_k, settings.all_scores)
    columns["images"] = list(map(len, places))
    if scores.attention_logits is None:  # a mean hides a small lesion, and its share shows it
        is_said = task.activate(scores.outputs).numpy() > 0.5
        shares = np.reshape([is_said[each].mean(axis=0) for each in places], pooled.shape).round(6)
        columns |= {f"share_{name}": shares[:, at].tolist() for at, name in enumerate(task.classes)}
    is_readable = np.array([len(each) > 0 for each in members.values()])
    typical = np.array([np.median(novelties[each]) for each in places])
    return {
        "group": list(members),
        **with_gaps(columns, is_readable),
        **status_columns(typical, is_readable),
    }

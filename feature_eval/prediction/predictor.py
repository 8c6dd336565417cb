"""Writes a classifier's predictions for a data set to a CSV file, with any maps and heat maps."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Self

import numpy as np
import torch

from feature_eval.core.claim import Output
from feature_eval.core.classifier import Classifier, status_columns, with_gaps
from feature_eval.core.feature_files import place_columns
from feature_eval.core.groups import members_of
from feature_eval.core.head import TileScores
from feature_eval.core.settings import PredictSettings
from feature_eval.core.tasks.task import Columns
from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data import (
    Decoder,
    NothingReadableError,
    check_images,
    chunk_rows,
    in_batches,
    loss_notes,
    sample_facts,
    workers_for,
)
from simclr.engine import World
from simclr.features import map_batches
from simclr.io.console import Progress, notice, pluralize, print_notes, say, some, warn
from simclr.io.errors import UserError
from simclr.io.files import atomic, open_csv, refuse_existing, unwritable, write_csv, write_rows
from simclr.io.fingerprints import fingerprint
from simclr.io.processes import usable_cores
from simclr.manifest import Manifest
from simclr.models import EmbeddedRows, Encoder, Weights, check_finite, embed_rows

# Dataset settings that do not affect the predictions, and so may change on a resume.
_FREE_KEYS = {"num_workers", "cache", "cache_gb", "max_unreadable"}
_CHECKED_AT_ONCE = 4096  # images between two checks of the value range


@dataclass(frozen=True)
class Predictor:
    """One run of the `predict` command. Every process calls `write`, and rank 0 writes."""

    classifier: Classifier
    manifest: Manifest
    settings: PredictSettings
    world: World
    pictures: dict[Path, Output]  # the claimed folders of `maps` and `explain`, by resolved path

    def write(self, out: Path) -> None:
        query = self.classifier.head.query
        has_attention = query is not None and bool(query.any()) and all(self.manifest.bags or [""])
        if self.settings.by_group or self.settings.maps or has_attention:
            self._write_at_once(out, has_attention)
        else:
            self._write_row_by_row(out)
        if self.settings.explain:
            say(f"Heat maps: {self.settings.explain}")

    def _write_row_by_row(self, out: Path) -> None:
        """Uses constant memory, and resumes after the rows that a killed command wrote."""
        if not self.world.is_rank_zero:
            list(self._embed(self.world.on_rank_zero(int)))
            return
        classifier, manifest = self.classifier, self.manifest
        stated = self.settings.model_dump_json(exclude={"device": True, "dataset": _FREE_KEYS})
        stamps = [] if manifest.stamps is None else [manifest.stamps]
        key = fingerprint(classifier.digest(), stated, "\0".join(manifest.names), *stamps)
        with GrowingCsv(out, key) as table:
            if not table.was_begun:
                self._refuse_existing_heat_maps()
            if done := self.world.on_rank_zero(lambda: table.rows_done):
                notice(f"going on after the {pluralize(done, 'row')} that an earlier start wrote")
            for batch in self._embed(done):
                outputs = classifier.head(batch.features)
                novelties = classifier.novelties(batch.features, outputs)
                table.add(self._image_table(batch.rows, batch.is_readable, outputs, novelties, {}))
                self._keep_pictures()  # a resumed command does not draw these again
        say(f"Wrote {pluralize(len(manifest.names), 'prediction')} to {out}")

    def _write_at_once(self, out: Path, has_attention: bool) -> None:
        """Keeps all scores in memory, since group labels, attention and maps need whole groups."""
        manifest, settings, head = self.manifest, self.settings, self.classifier.head
        rows, groups, maps = np.arange(len(manifest.names)), {}, None
        if settings.by_group or has_attention:
            groups = members_of(manifest.bags, rows, "level=group")
        self.world.on_rank_zero(self._refuse_existing_heat_maps)
        if settings.maps:
            from simclr.slides import Maps  # matplotlib is slow to import

            folder = Path(settings.maps).expanduser().resolve()
            slides = manifest.slides or manifest.groups
            maps = Maps(settings.dataset.source, folder, slides, manifest.positions)
        is_readable, found = np.zeros(len(rows), bool), [np.empty(0)]

        def features() -> Iterator[torch.Tensor]:
            yield torch.empty(0, head.weight.shape[1])
            for batch in self._embed(0):
                is_readable[batch.rows] = batch.is_readable
                found.append(self.classifier.novelties(batch.features, head(batch.features)))
                yield batch.features

        scores = TileScores.of(head, features())
        if not self.world.is_rank_zero:
            return
        index, novelties = np.cumsum(is_readable) - 1, np.concatenate(found)  # of readable rows
        groups = {name: index[each[is_readable[each]]] for name, each in groups.items()}
        if settings.by_group:
            table = self._group_table(scores, groups, novelties)
            written = f"predictions for {pluralize(len(groups), 'group')}"
        else:
            extra: Columns = {}
            if has_attention:
                extra["attention"] = scores.attention(groups.values()).round(4).tolist()
            table = self._image_table(rows, is_readable, scores.outputs, novelties, extra)
            written = pluralize(len(rows), "prediction")
        if maps and is_readable.any():
            for name in (f"{x}{suffix}" for x in set(slides or ()) for suffix in (".png", ".tif")):
                self.pictures[folder].add(folder / name)
            values, task = head.task.activate(scores.outputs).numpy(), head.task
            files = maps.write(rows[is_readable], values, task.classes, task.name == "multilabel")
            say(f"Wrote {pluralize(len(files), 'map')} to {settings.maps}")
        write_csv(out, list(table), zip(*table.values(), strict=True))
        self._keep_pictures()
        say(f"Wrote {written} to {out}")

    def _keep_pictures(self) -> None:
        for output in self.pictures.values():
            output.finish()

    def _embed(self, first_row: int) -> Iterator[EmbeddedRows]:
        """Streams the features, and saves each image's heat map on the way if `explain` is set."""
        weights, manifest = self.classifier.weights, self.manifest
        batches = _stream(weights, manifest, first_row, self.settings.dataset, self.world)
        if not self.settings.explain:
            yield from batches
            return
        from feature_eval.analysis.heat_maps import Explainer  # matplotlib is slow to import

        explainer, output = Explainer(self.classifier), self.pictures[self._heat_map_folder]
        for batch in batches:
            for row in batch.rows[batch.is_readable].tolist():
                path = self._heat_map_path(manifest.names[row])
                with atomic(path if path.exists() else output.add(path)) as draft:
                    explainer.picture(manifest.reader, row).save(draft, "PNG")
            yield batch

    @cached_property
    def _heat_map_folder(self) -> Path:
        return Path(str(self.settings.explain)).expanduser().resolve()

    def _heat_map_path(self, name: str) -> Path:
        """`EXPLAIN/NAME.png`. An absolute name or a `..` cannot lead out of that folder."""
        path = PureWindowsPath(name)  # this class parses both kinds of slash, and drive letters
        parts = ["__" if part == ".." else part for part in path.parts[bool(path.anchor) :]]
        return self._heat_map_folder / f"{'/'.join(parts)}.png"

    def _refuse_existing_heat_maps(self) -> None:
        for path in map(self._heat_map_path, self.manifest.names if self.settings.explain else ()):
            if path.exists():
                raise UserError(
                    f"{path} already exists. Set explain to another folder, or remove it."
                )

    def _class_columns(self, outputs: torch.Tensor) -> Columns:
        task = self.classifier.head.task
        return task.columns(outputs, self.settings.top_k, self.settings.all_scores)

    def _image_table(
        self,
        rows: np.ndarray,
        is_readable: np.ndarray,
        outputs: torch.Tensor,
        novelties: np.ndarray,
        extra: Columns,
    ) -> Columns:
        manifest, span = self.manifest, slice(rows[0], rows[-1] + 1)
        positions = None if manifest.positions is None else manifest.positions[span]
        return {
            "path": manifest.names[span],
            **with_gaps(self._class_columns(outputs), is_readable),
            **place_columns(manifest.bags[span] if manifest.bags else None, positions),
            **with_gaps(extra, is_readable),
            **status_columns(novelties, is_readable),
        }

    def _group_table(
        self, scores: TileScores, groups: dict[str, np.ndarray], novelties: np.ndarray
    ) -> Columns:
        task, members = scores.task, [each for each in groups.values() if len(each)]
        pooled = scores.pooled(members) if members else scores.outputs
        columns = self._class_columns(pooled) | {"images": list(map(len, members))}
        # A mean over tiles hides a small lesion, so also give each class's share of the tiles.
        if scores.attention_logits is None:
            is_positive = task.activate(scores.outputs).numpy() > 0.5
            shares = np.reshape([is_positive[each].mean(axis=0) for each in members], pooled.shape)
            for at, name in enumerate(task.classes):
                columns[f"share_{name}"] = shares[:, at].round(6).tolist()
        is_readable = np.array([len(each) > 0 for each in groups.values()])
        medians = np.array([np.median(novelties[each]) for each in members])
        return {
            "group": list(groups),
            **with_gaps(columns, is_readable),
            **status_columns(medians, is_readable),
        }


def _stream(
    weights: Weights, manifest: Manifest, first_row: int, settings: DatasetSettings, world: World
) -> Iterator[EmbeddedRows]:
    """Embeds the rows from `first_row` on, keeping none. All processes call it, for rank 0."""
    encoder, count = Encoder(weights, world.frozen_precision).to(world.device), len(manifest.names)
    members = encoder.member_inputs
    specs = [each.decode_spec() for each in members]
    workers = workers_for(count - first_row, if_auto(settings.num_workers, min(16, usable_cores())))
    size = min(map(chunk_rows, specs)) if world.device.type == "cpu" else encoder.batch_size
    batches = in_batches(np.arange(first_row, count), size)
    embed = partial(embed_rows, encoder, manifest.reader, workers=workers)
    for member in members if count > _CHECKED_AT_ONCE else ():  # refuse before any long work
        facts = sample_facts(manifest, member)
        check_images(facts[facts["bands"] > 0], member)
    seen: list[list[np.ndarray]] = [[] for _ in members]  # a running sample of each one's facts
    decoder, errors = Decoder(manifest, specs[0], 0, settings.max_unreadable), dict[int, str]()
    with Progress("predicting", count, first_row) as progress:
        for embedded in map_batches(embed, batches, world):
            check_finite(embedded.features, weights.origin)
            for member, kept, facts in zip(members, seen, embedded.facts, strict=True):
                kept.append(facts)
                if sum(map(len, kept[1:])) >= _CHECKED_AT_ONCE:
                    check_images(facts := np.concatenate(kept), member)
                    kept[:] = [facts[::2].copy()]
            try:
                decoder.note_errors(embedded.errors, errors)
            except NothingReadableError as error:  # not fatal: each image still gets a row
                warn(str(error))
            progress.advance(len(embedded.rows))
            yield embedded
    for member, kept in zip(members, seen, strict=True):
        if kept and len(facts := np.concatenate(kept)):
            check_images(facts, member)
            print_notes(loss_notes(facts, member))
    if 0 < len(errors) < count:
        listed = [f"{manifest.names[row]} ({why})" for row, why in sorted(errors.items())]
        warn(f"could not read {pluralize(len(listed), 'image')}: {some(listed, 10)}")


class GrowingCsv:
    """A resumable CSV file. Until it ends, it is `NAME.csv.KEY.partial`, for the inputs' KEY."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._draft = path, path.with_name(f"{path.name}.{key[:12]}.partial")
        self.was_begun, self.rows_done = self._draft.exists(), 0  # by an earlier command

    def __enter__(self) -> Self:
        try:
            self.rows_done = max(0, _keep_whole_lines(self._draft) - 1)
            self._file = open_csv(self._draft, "a" if self.rows_done else "w")
        except OSError as error:
            raise unwritable(self._path, error) from error
        return self

    def add(self, table: Columns) -> None:
        try:
            header = None if self._file.tell() else list(table)
            write_rows(self._file, header, zip(*table.values(), strict=True))
            self._file.flush()
        except OSError as error:
            raise unwritable(self._path, error) from error

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            with self._file:
                os.fsync(self._file.fileno())
            if not error:
                refuse_existing(self._path)
                self._draft.replace(self._path)
                drafts = f"{glob.escape(self._path.name)}.{'?' * 12}.partial"
                for stale in self._path.parent.glob(drafts):
                    stale.unlink()
            elif isinstance(error, UserError) and not isinstance(error.__cause__, OSError):
                self._draft.unlink()  # the images were refused, so its rows may be wrong
        except OSError as failure:
            raise unwritable(self._path, failure) from failure


def _keep_whole_lines(path: Path) -> int:
    """Truncates an unfinished last row, and returns the number of complete rows."""
    lines = end = position = quotes = 0
    with path.open("ab+") as file:
        file.seek(0)
        for text in file:
            position, quotes = position + len(text), quotes + text.count(b'"')
            if text.endswith(b"\r\n") and not quotes % 2:  # not inside a quoted cell
                lines, end = lines + 1, position
        file.truncate(end)
    return lines

"""Reads tables in memory, of pandas, polars or pyarrow, by position and as their CSV file."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import annotate
from simclr.ingest.arrays import JoinedReader, Part, is_column, is_image, is_table, values_of
from simclr.ingest.dataset_csv import is_dataset_text, read_dataset_csv
from simclr.ingest.files import EveryImage, FileReader
from simclr.ingest.listing import read_listing
from simclr.ingest.rows import Rows
from simclr.ingest.tables import MissingColumnError, chosen_name, find_columns
from simclr.io.errors import UserError
from simclr.io.workbooks import csv_text
from simclr.manifest import Manifest

_NAME = "the table"
_GIVEN = "\0"  # the title of a pair's labels, until it is known which column they continue


def read_frames(parts: Sequence[Part], settings: DatasetSettings) -> Manifest:
    """Reads the parts as one table, whose column of images holds paths or the images themselves."""
    path = settings.path_column or "path"
    frames = [_columns(part, settings) for part in parts]
    titles = list(chain(*frames))
    if "target" in titles and (settings.label_column or "label") not in titles:
        given = "target"
    else:
        given = settings.target_column or settings.label_column or "label"
    frames = [{given if x == _GIVEN else x: frame[x] for x in frame} for frame in frames]
    blanks = [[None] * len(part.images) for part in parts]
    columns = {
        title: [frame.get(title, blank) for frame, blank in zip(frames, blanks, strict=True)]
        for title in chain(*frames)
    }
    images = columns.pop(path) if any(map(_holds_pixels, columns.get(path, ()))) else None
    cells = {title: list(map(_cell, chain(*each))) for title, each in columns.items()}
    lines = list(range(2, 2 + sum(map(len, blanks))))
    if images is None:
        text = csv_text([cells, *zip(*cells.values(), strict=True)])
        if is_dataset_text(text):
            return read_dataset_csv(Path(_NAME), settings, {"": text})
        manifest = read_listing(Path(_NAME), settings, sheets={"": text})
        if not isinstance(settings, EveryImage):
            return manifest
        # A row without a path keeps its position, as an unreadable image.
        row_of = {line: row for row, line in enumerate(np.asarray(manifest.columns["lines"]))}
        rows = [row_of.get(line, len(manifest)) for line in lines]
        return manifest.concatenate(Manifest.of(FileReader("", [""]), [""])).take(rows)
    manifest = Manifest.of(JoinedReader(images), [str(line - 2) for line in lines])
    if isinstance(settings, EveryImage):
        return manifest
    titles = list(cells)
    found = find_columns(titles, settings.updated(path_column=None), _NAME)
    by_role = {role: cells.pop(titles[at]) for role, at in found.items() if role != "path"}
    return annotate(manifest, Rows(_NAME, manifest.names, by_role, cells, lines, ","), settings)


def _columns(part: Part, settings: DatasetSettings) -> dict[str, Any]:
    """Returns a part's columns, titled alike in all parts if they have a role such as `label`."""

    def title(role: str) -> str:
        return chosen_name(settings, role) or role

    if not is_table(part.images):
        columns = {title("path"): values_of(part.images) if is_column(part.images) else part.images}
    else:
        columns = _columns_of_table(part.images)
        titles = list(columns)
        with suppress(MissingColumnError):  # another split may have it, or it is reported later
            for role, at in find_columns(titles, settings, _NAME).items():
                titles[at] = title(role)
        columns = dict(zip(titles, columns.values(), strict=True))
        if not settings.path_column and (held := [x for x in titles if _holds_pixels(columns[x])]):
            if len(held) > 1 and "path" not in held:
                raise UserError(f"{_NAME} has images in {held}. Set dataset.path_column to one.")
            columns["path"] = columns.pop("path" if "path" in held else held[0])
    if part.labels is not None:
        if len(part.labels) != (count := len(part.images)):
            raise UserError(f"{_NAME} has {count:,} rows but {len(part.labels):,} labels.")
        columns = {name: x for name, x in columns.items() if name not in ("label", "target")}
        if is_table(part.labels) and part.labels.shape[1] > 1:
            columns |= _columns_of_table(part.labels)
        else:
            is_nested = getattr(part.labels, "shape", ())[1:] == (1,)
            labels = np.asarray(part.labels)[:, 0] if is_nested else part.labels
            columns[_GIVEN] = values_of(labels)
    return columns | ({title("split"): [part.split] * len(part.images)} if part.split else {})


def _columns_of_table(table: Any) -> dict[str, list[Any]]:
    names = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    if len(set(names)) < len(names):
        raise UserError(f"{_NAME} has two columns of one name. Remove or rename one.")
    columns = {str(name): values_of(table[name]) for name in names}
    for name in filter(None, table.index.names if hasattr(table, "iloc") else ()):
        columns.setdefault(str(name), values_of(table.index.get_level_values(name)))
    return columns


def _holds_pixels(column: Any) -> bool:
    first = next((column[row] for row in range(len(column)) if column[row] is not None), None)
    return not isinstance(first, str | os.PathLike) and is_image(JoinedReader([[first]])[0])


def _cell(value: Any) -> str:
    if isinstance(value, str | int | float | os.PathLike):
        return str(value)
    if value is None or is_image(value):
        return ""
    return str(value.tolist() if hasattr(value, "tolist") else value)

"""Reads Parquet tables of images, as Hugging Face stores them."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import with_class_columns, with_label_lists, with_splits_and_places
from simclr.ingest.arrays import JoinedReader
from simclr.ingest.files import EveryImage, LastOpened, reading
from simclr.ingest.groups import group_noun
from simclr.ingest.labels import labels_or_targets, with_class_names, with_label_cells
from simclr.ingest.rows import Rows
from simclr.ingest.splits import are_split_names, parse_name, splits_of_shards
from simclr.ingest.tables import SAMPLE_ROWS, column_marks, find_columns, plain
from simclr.io.errors import UserError, needs_extra
from simclr.io.files import read_bytes
from simclr.labels import LabelSets, as_cells
from simclr.manifest import Manifest, SourceReader


def _read_group(path: Path, group: int, column: str) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path).read_row_group(group, [column], use_threads=False).column(0)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with needs_extra("parquet", "reading Parquet"):
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile
    with reading(path, "Give whole files with equal columns.", KeyError, ArrowException):
        yield ParquetFile(path)


class _ImageColumn:
    """The images in one column of a file. It is empty if the file has no such column."""

    def __init__(self, path: Path, name: str, read_group: LastOpened) -> None:
        self._path, self._name, self._read_group = path, name, read_group
        with _opened(path) as file:
            groups = range(file.num_row_groups if name in file.schema_arrow.names else 0)
            self._starts = [0, *accumulate(file.metadata.row_group(x).num_rows for x in groups)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Any:
        group = bisect_right(self._starts, row) - 1
        cell = self._read_group(self._path, group, self._name)[row - self._starts[group]].as_py()
        if not isinstance(cell, dict):
            return cell
        return cell["bytes"] or read_bytes(self._path.parent / cell["path"])


def open_columns(origins: Sequence[tuple[str, str]]) -> SourceReader:
    """Returns a reader of the given (file, column) pairs, which keeps one row group in memory."""
    read_group = LastOpened(_read_group)
    reader = JoinedReader([_ImageColumn(Path(x), name, read_group) for x, name in origins], origins)
    reader.in_memory, reader.sequential = False, True
    return reader


def read_parquet(files: Sequence[Path], root: Path, settings: DatasetSettings) -> Manifest:
    """Reads Parquet files that all have the same columns."""
    names, counts, cells = list[str](), list[int](), defaultdict[str, list[Any]](list)
    for index, path in enumerate(files):
        with _opened(path) as file:
            schema = file.schema_arrow
            if index == 0:
                columns = _columns(schema, settings, path)
                spare = {name: list[str]() for name in _useful_columns(file, columns)}
            schema.field(columns["path"])  # raises KeyError if this file lacks the images
            for role in columns.keys() - {"path"}:
                cells[role] += file.read([columns[role]])[columns[role]].to_pylist()
            for name in spare.keys() & schema.names:
                spare[name].extend(as_cells(file.read([name])[name].to_pylist()))
            counts.append(file.metadata.num_rows)
        prefix = path.relative_to(root).as_posix()
        names += [f"{prefix}/{row}" for row in range(counts[-1])]

    reader = open_columns([(str(path), columns["path"]) for path in files])
    manifest, table = Manifest.of(reader, names), str(files[0])
    if isinstance(settings, EveryImage):
        return manifest
    if "split" not in cells and (splits := splits_of_shards(files, root, settings)):
        manifest = manifest.with_columns(splits=[*np.array(splits, object).repeat(counts)])
    by_role = {role: as_cells(values) for role, values in cells.items()}
    spare = {name: column for name, column in spare.items() if len(column) == len(names)}
    rows = Rows(table, names, by_role, spare, list(range(1, len(names) + 1)), ",")
    manifest, spare = with_splits_and_places(manifest, rows, settings)
    classes = _class_names(schema, columns.get("label"))
    if any(isinstance(value, list | dict) for value in cells.get("label", ())):
        hint = f"{table} has records in {columns['label']}. Set dataset.label_column to another."
        manifest = replace(manifest, label_hint=hint)
        lists = [value for value in cells["label"] if value is not None]
        if all(isinstance(x, list) and not {list, dict} & set(map(type, x)) for x in lists):
            sets = LabelSets.of_lists(cells["label"], classes)
            manifest = with_label_lists(manifest, sets, table)
    elif "label" in cells:
        labels, targets = labels_or_targets(cells["label"])
        manifest = manifest.with_columns(targets=targets)
        if labels:
            manifest = with_label_cells(manifest, labels, table, settings)
    elif "target" not in cells:
        # The other columns may be large, so they are named in the hint without being read.
        unread = [name for name in schema.names if name not in columns.values()]
        manifest = with_class_columns(manifest, spare, table, unread)
    if "target" in cells:
        try:
            manifest = manifest.with_columns(targets=np.array(cells["target"], np.float64))
        except ValueError as error:
            raise UserError(
                f"{table}: {columns['target']} is not numeric. Name it as dataset.label_column."
            ) from error
    return with_class_names(manifest, classes)


def _class_names(schema: Any, column: str | None) -> list[str]:
    """Returns the class names that Hugging Face stores in the schema for a label column."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return feature["names"] if isinstance(feature.get("names"), list) else []


def _useful_columns(file: Any, columns: dict[str, str]) -> list[str]:
    """Selects the other columns that may hold groups, splits, positions or classes."""
    kinds = {f.name: str(f.type) for f in file.schema_arrow if f.name not in columns.values()}
    numeric = [n for n in kinds if kinds[n].startswith(("bool", "int", "uint", "float", "double"))]
    texts = [n for n in kinds if kinds[n].endswith("string") or kinds[n].startswith("dictionary")]
    first = next(file.iter_batches(SAMPLE_ROWS, columns=texts), None) if texts else None
    starts = {name: as_cells(first[name].to_pylist()) for name in texts} if first else {}
    useful = {name for name, cells in starts.items() if are_split_names(set(cells) - {""})}
    useful |= {n for n in numeric + texts if group_noun(n) or parse_name(n).split_word}
    useful |= {name for name in numeric if plain(name) in ("x", "y")}
    if not {"label", "target"} & columns.keys():
        useful.update(numeric)
        useful |= {n for n, x in starts.items() if not any(x) or column_marks(x) is not None}
    return [name for name in kinds if name in useful]


def _columns(schema: Any, settings: DatasetSettings, path: Path) -> dict[str, str]:
    found = find_columns(schema.names, settings, str(path))
    columns = {role: schema.names[position] for role, position in found.items()}
    images = [field.name for field in schema if "binary" in str(field.type)]
    if columns.get("path") not in images:
        if len(images) != 1 or settings.path_column:
            raise UserError(
                f"{path} has {len(images)} columns of image bytes among {', '.join(schema.names)}. "
                "Set dataset.path_column to one."
            )
        columns["path"] = images[0]
    return columns

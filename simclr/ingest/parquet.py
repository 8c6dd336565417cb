"""Reads Parquet tables of images, as Hugging Face stores them."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import with_label_lists, with_splits_and_places
from simclr.ingest.archives import splits_of_shards
from simclr.ingest.class_columns import column_marks, with_class_columns
from simclr.ingest.files import LastOpened, member_stamps
from simclr.ingest.given_splits import are_split_names
from simclr.ingest.groups import group_noun
from simclr.ingest.labels import labels_or_targets, with_class_names, with_label_cells
from simclr.ingest.rows import Rows
from simclr.ingest.split_names import parse_name
from simclr.ingest.tables import SAMPLE_ROWS, find_columns, plain
from simclr.io.errors import UserError, first_line, needs_extra
from simclr.io.files import read_bytes
from simclr.labels import LabelSets
from simclr.manifest import Location, Manifest, SourceReader


def _read_group(path: Path, group: int, column: str) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path).read_row_group(group, [column], use_threads=False).column(0)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with needs_extra("parquet", "reading Parquet"):
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile
    try:
        yield ParquetFile(path)
    except (OSError, KeyError, ArrowException) as error:
        raise UserError(
            f"cannot read {path}: {first_line(error)}. Give whole files with equal columns."
        ) from error


def _row_group_starts(file: Any) -> list[int]:
    """Returns the first row of each row group, followed by the number of rows."""
    sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    return [0, *accumulate(sizes)]


class _ParquetReader(SourceReader):
    sequential = True

    def __init__(
        self, parts: list[tuple[Path, str]], starts: list[list[int]], places: Sequence[Any]
    ) -> None:
        self._parts, self._starts = parts, starts  # (file, image column), and its row group starts
        self._places = np.array(places, np.int64).reshape(-1, 2)  # part index, and row in the file
        self._group = LastOpened(_read_group)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: int) -> Any:
        part, position = self._places[row].tolist()
        (path, column), starts = self._parts[part], self._starts[part]
        group = bisect_right(starts, position) - 1
        cell = self._group(path, group, column)[position - starts[group]].as_py()
        if not isinstance(cell, dict):
            return cell
        return cell["bytes"] or read_bytes(path.parent / cell["path"])

    def locate(self, row: int) -> Location:
        part, position = self._places[row].tolist()
        path, column = self._parts[part]
        return Location(str(path), [f"{column}/{position}"])

    def stamps(self, rows: np.ndarray) -> np.ndarray:
        return member_stamps(self._parts, self._places[rows])


def open_parquet_rows(locations: Sequence[Location]) -> SourceReader:
    """Returns a reader of `column/row` members. Raises KeyError for a missing one."""
    parts, starts, places = dict[tuple[str, str], int](), list[list[int]](), []
    for path, members in locations:
        column, _, position = members[0].rpartition("/")
        if (part := parts.setdefault((path, column), len(parts))) == len(starts):
            with _opened(Path(path)) as file:
                starts.append(_row_group_starts(file) if column in file.schema_arrow.names else [0])
        if not position.isdecimal() or int(position) >= starts[part][-1]:
            raise KeyError(f"{path}/{members[0]}")
        places.append((part, int(position)))
    return _ParquetReader([(Path(path), column) for path, column in parts], starts, places)


def read_parquet(files: Sequence[Path], root: Path, settings: DatasetSettings) -> Manifest:
    """Reads Parquet files that all have the same columns."""
    names, places, starts = [], [], list[list[int]]()
    cells: dict[str, list[Any]] = {}
    spare: dict[str, list[str]] = {}
    for index, path in enumerate(files):
        with _opened(path) as file:
            schema = file.schema_arrow
            if index == 0:
                columns = _columns(schema, settings, path)
                spare = {name: [] for name in _useful_columns(file, columns)}
            schema.field(columns["path"])  # raises KeyError if this file lacks the images
            for role in columns.keys() - {"path"}:
                column = file.read([columns[role]]).column(columns[role])
                cells.setdefault(role, []).extend(column.to_pylist())
            for name in spare.keys() & schema.names:
                spare[name].extend(_texts(file.read([name])[name].to_pylist()))
            starts.append(_row_group_starts(file))
        prefix, count = path.relative_to(root).as_posix(), starts[-1][-1]
        names += [f"{prefix}/{row}" for row in range(count)]
        places += [(index, row) for row in range(count)]

    reader = _ParquetReader([(path, columns["path"]) for path in files], starts, places)
    manifest, table = Manifest.of(reader, names), str(files[0])
    if "split" not in cells and (splits := splits_of_shards(files, root, settings)):
        manifest = manifest.with_columns(splits=[splits[index] for index, _ in places])
    by_role = {role: _texts(values) for role, values in cells.items()}
    spare = {name: column for name, column in spare.items() if len(column) == len(names)}
    rows = Rows(table, names, by_role, spare, list(range(1, len(names) + 1)), ",")
    manifest, spare = with_splits_and_places(manifest, rows, settings)
    classes = _class_names(schema, columns.get("label"))
    if any(isinstance(value, list | dict) for value in cells.get("label", ())):
        hint = f"{table} has records in {columns['label']}. Set dataset.label_column to another."
        manifest = replace(manifest, label_hint=hint)
        if all(map(_is_flat_list, cells["label"])):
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


def _is_flat_list(value: Any) -> bool:
    items = [] if value is None else value
    return isinstance(items, list) and not any(isinstance(item, list | dict) for item in items)


def _useful_columns(file: Any, columns: dict[str, str]) -> list[str]:
    """Selects the other columns that may hold groups, splits, positions or classes."""
    kinds = {f.name: str(f.type) for f in file.schema_arrow if f.name not in columns.values()}
    numeric = [n for n in kinds if kinds[n].startswith(("bool", "int", "uint", "float", "double"))]
    texts = [n for n in kinds if kinds[n].endswith("string") or kinds[n].startswith("dictionary")]
    first = next(file.iter_batches(SAMPLE_ROWS, columns=texts), None) if texts else None
    starts = {name: _texts(values) for name, values in (first.to_pydict() if first else {}).items()}
    useful = {name for name, cells in starts.items() if are_split_names(set(cells) - {""})}
    useful |= {n for n in numeric + texts if group_noun(n) or parse_name(n).split_word}
    useful |= {name for name in numeric if plain(name) in ("x", "y")}
    if not {"label", "target"} & columns.keys():
        useful.update(numeric)
        useful |= {
            n for n, cells in starts.items() if not any(cells) or column_marks(cells) is not None
        }
    return [name for name in kinds if name in useful]


def _texts(values: list[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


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

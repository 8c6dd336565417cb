"""Parquet tables of images, as Hugging Face stores them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import label_by_columns, set_splits_and_places, several_hint
from simclr.ingest.archives import LastOpened, splits_of_shards
from simclr.ingest.arrays import with_class_names
from simclr.ingest.given_splits import are_split_names
from simclr.ingest.groups import group_noun
from simclr.ingest.labels import LabelSets, column_marks, set_labels
from simclr.ingest.rows import Rows
from simclr.ingest.split_names import parse_name
from simclr.ingest.tables import SAMPLE_ROWS, find_columns, plain
from simclr.io.errors import UserError, first_line, needs_extra
from simclr.io.files import read_bytes
from simclr.manifest import Manifest, labels_or_targets, member_stamps


def _read_group(path: Path, group: int, column: str) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(path).read_row_group(group, [column], use_threads=False).column(0)


class _ParquetReader:
    def __init__(self, files: Sequence[Path], column: str, places: np.ndarray) -> None:
        self._files, self._column, self._places = files, column, places
        self._group = LastOpened(_read_group)

    def __getitem__(self, row: int) -> Any:
        file, group, position = self._places[row].tolist()
        cell = self._group(self._files[file], group, self._column)[position].as_py()
        if not isinstance(cell, dict):
            return cell
        return cell["bytes"] or read_bytes(self._files[file].parent / cell["path"])


def read_parquet(files: Sequence[Path], root: Path, settings: DatasetSettings) -> Manifest:
    with needs_extra("parquet", "reading Parquet"):
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile

    names, places, stamps = [], [], []
    cells: dict[str, list[Any]] = {}
    spare: dict[str, list[str]] = {}
    columns: dict[str, str] = {}
    for number, path in enumerate(files):
        try:
            file = ParquetFile(path)
            schema = file.schema_arrow
            columns = columns or _columns(schema, settings, path)
            for role in columns.keys() - {"path"}:
                column = file.read([columns[role]]).column(columns[role])
                cells.setdefault(role, []).extend(column.to_pylist())
            if not number:
                spare = {name: [] for name in _useful_columns(file, columns)}
            for name in spare.keys() & schema.names:
                spare[name].extend(_texts(file.read([name])[name].to_pylist()))
        except (OSError, KeyError, ArrowException) as error:
            raise UserError(
                f"cannot read {path}: {first_line(error)}. Give whole files with equal columns."
            ) from error
        for group in range(file.num_row_groups):
            places += [(number, group, at) for at in range(file.metadata.row_group(group).num_rows)]
        count = file.metadata.num_rows
        names += [f"{path.relative_to(root).as_posix()}/{row}" for row in range(count)]
        stamps.append(
            member_stamps(path, count) + np.uint64(schema.names.index(columns["path"]) << 40)
        )

    reader = _ParquetReader(files, columns["path"], np.array(places, np.int64))
    manifest = Manifest(reader, names, np.concatenate(stamps), sequential=True)
    if splits := "split" not in cells and splits_of_shards(files, root, settings):
        manifest.splits = [splits[place[0]] for place in places]
    by_role = {role: _texts(values) for role, values in cells.items()}
    spare = {name: column for name, column in spare.items() if len(column) == len(names)}
    rows = Rows(str(files[0]), names, by_role, spare, list(range(1, len(names) + 1)), ",")
    spare = set_splits_and_places(manifest, rows, settings)
    classes = _class_names(schema, columns.get("label"))
    if any(isinstance(value, list | dict) for value in cells.get("label", ())):
        manifest.label_hint = (
            f"{files[0]} has records in {columns['label']}. Set dataset.label_column to another."
        )
        if all(map(_is_flat_list, cells["label"])):
            manifest.label_sets = LabelSets.of_lists(cells["label"], classes)
            manifest.label_hint = several_hint(str(files[0]))
    elif "label" in cells:
        labels, manifest.targets = labels_or_targets(cells["label"])
        if labels:
            set_labels(manifest, labels, rows.table, settings)
    elif "target" not in cells:
        # Other columns may be large, so they are only named.
        unused = [name for name in schema.names if name not in columns.values()]
        label_by_columns(manifest, spare, rows.table, unused)
    if "target" in cells:
        try:
            manifest.targets = np.array(cells["target"], np.float64)
        except ValueError as error:
            raise UserError(
                f"{files[0]}: {columns['target']} is not numeric. Name it as dataset.label_column."
            ) from error
    return with_class_names(manifest, classes)


def _class_names(schema: Any, column: str | None) -> list[str]:
    """The names that Hugging Face notes for a column of classes, or of lists of them."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return feature["names"] if isinstance(feature.get("names"), list) else []


def _is_flat_list(value: Any) -> bool:
    items = [] if value is None else value
    return isinstance(items, list) and not any(isinstance(item, list | dict) for item in items)


def _useful_columns(file: Any, columns: dict[str, str]) -> list[str]:
    """The further columns that may hold groups, splits, positions or classes, and so are read."""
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

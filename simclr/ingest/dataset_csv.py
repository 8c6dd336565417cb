"""Writes a manifest as dataset.csv, and reads that table back without any inference.

Users may edit the table in a spreadsheet and pass it as `--data`. docs/data.md lists its columns.
"""

import csv
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import FROM_PYTHON
from simclr.images import is_image_file
from simclr.ingest.archives import open_tar_members, open_zip_members
from simclr.ingest.arrays import NAMED, open_arrays, read_named
from simclr.ingest.files import IMAGE_SUFFIXES, SHARD_SUFFIXES, TAR_SUFFIXES, FileReader
from simclr.ingest.groups import group_noun
from simclr.ingest.parquet import open_columns
from simclr.ingest.splits import split_column
from simclr.ingest.tables import Table, chosen_name, find_columns, parse_numbers, plain, read_table
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.io.files import open_regular, read_bytes, unescape_formula, write_csv
from simclr.io.workbooks import WORKBOOK_SUFFIXES, Sheets, read_sheets, refuse_uncomputed
from simclr.labels import SEPARATOR, LabelSets, clean_names, identity, in_class_order
from simclr.manifest import (
    LEFT_OUT,
    TRAIN,
    UNLABELED,
    CombinedReader,
    Location,
    Manifest,
    SourceReader,
)

_NAME = "name_in_source"  # this column also tells a dataset.csv from any other list
_HEADER = re.compile(r"^.*name[ _-]*in[ _-]*source.*$", re.IGNORECASE | re.MULTILINE)
_GROUPS = {"group": "groups", "patient": "patients", "slide": "slides", "bag": "chosen_groups"}
_COLUMNS = (
    *("path", "label", "split", _NAME, "member", "band_files", "target", "x", "y", "extra"),
    *("class_index", "label_separator", "label_set", "label_set_index", *_GROUPS),
)
# What `write_csv` makes of a byte in a file name that is not valid UTF-8.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_Cells = dict[str, list[str]]  # the columns of a table, by title


def write_dataset_csv(manifest: Manifest, table: Path) -> None:
    """Writes the four main columns and the names, and the others only where they have values."""
    blank, cwd = [""] * len(manifest), os.getcwd()
    paths, members, band_files = [], list(blank), list(blank)
    for row in range(len(manifest)):
        container, files = manifest.reader.locate(row)
        path = container or (files[0] if files else "")
        paths.append(os.path.join(cwd, path) if path else FROM_PYTHON)
        if container:
            members[row] = files[0]
        if len(files) > 1:
            start = os.path.dirname(files[0]) or "."
            rest = files[1:] if container else [os.path.relpath(x, start) for x in files[1:]]
            band_files[row] = json.dumps(rest, ensure_ascii=False)
    labels = manifest.labels or blank
    main = {"path": paths, "label": labels, "split": manifest.splits or [TRAIN] * len(blank)}
    main |= {"group": manifest.groups or blank, _NAME: manifest.names}

    more: dict[str, Any] = {title: manifest.columns.get(x) for title, x in _GROUPS.items()}
    more |= {"member": members, "band_files": band_files}
    numbers = {"target": manifest.targets}
    if manifest.positions is not None:
        numbers |= dict(zip("xy", manifest.positions.T, strict=True))
    for title, values in numbers.items():
        more[title] = None if values is None else [x if x == x else "" for x in values.tolist()]
    if manifest.is_extra is not None:
        more["extra"] = ["yes" if flag else "" for flag in manifest.is_extra.tolist()]
    if manifest.may_hold_tags and re.search("[ ,;]", "".join(set(labels))):
        more["label_separator"] = ["auto"] * len(blank)
    index = {name: at for at, name in enumerate(manifest.class_order or ())} if any(labels) else {}
    more["class_index"] = [index.get(label, "") for label in labels]
    unused = [{"label": x, "class_index": index[x]} for x in sorted(index.keys() - set(labels))]
    if (sets := manifest.label_sets) and not sets.flaw:
        more["label_set"] = sets.cells()
        indices = list(map(str, range(len(sets.classes))))
        more["label_set_index"] = replace(sets, classes=indices).cells()
        absent = np.flatnonzero(~(sets.marks == 1).any(axis=0)).tolist()
        unused += [{"label_set": sets.classes[at], "label_set_index": at} for at in absent]
    columns = main | {title: x for title, x in more.items() if x and x != blank}
    # A class without any image gets a row without a path, so that it keeps its index.
    last_rows = ([row.get(title, "") for title in columns] for row in unused)
    write_csv(table, list(columns), chain(zip(*columns.values(), strict=True), last_rows))


def is_dataset_csv(path: Path) -> bool:
    """Whether a file has the header of a dataset.csv, whatever its name and encoding."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES and os.path.isfile(path):
        return any(map(is_dataset_text, read_sheets(path, None).values()))
    if not (path.suffix.lower() in (".csv", ".tsv", ".txt") and os.path.isfile(path)):
        return False
    with suppress(OSError), open_regular(path) as file:  # the list reader reports any error
        return is_dataset_text(file.read(2**13).replace(b"\0", b"").decode("latin-1"))
    return False


def is_dataset_text(text: str) -> bool:
    return bool(_HEADER.search(text[: 2**13]))


def read_dataset_csv(
    path: Path, settings: DatasetSettings, sheets: Sheets | None = None
) -> Manifest:
    """Reads a dataset.csv that a user may have edited and saved from a spreadsheet."""
    notes = Notes()
    texts = filter(_HEADER.search, (sheets or read_sheets(path, settings.encoding, notes)).values())
    text = re.sub(r"\r\n?", "\n", next(texts, ""))
    if not (title_line := _HEADER.search(text)):
        raise UserError(f"cannot read the header of {path}. Save it as UTF-8.")
    delimiter = max(",;\t|", key=title_line[0].count)
    # Blank lines take the place of any titles above the header, so that line numbers stay right.
    text = "\n" * text.count("\n", 0, title_line.start()) + text[title_line.start() :]
    table = read_table(text, str(path), delimiter, lambda x: x.lower().endswith(IMAGE_SUFFIXES))
    table.header, _ = table.rows.pop(0), table.lines.pop(0)
    positions = _column_positions(table.header, settings, table.name)
    _keep_image_rows(table, positions, notes)
    cells = {title: table.column(at) for title, at in positions.items()}
    refuse_uncomputed(chain(*cells.values()), path)
    ids = [title for title in table.header if group_noun(title) and plain(title) != "group"]
    if ids and not any(cells.get("group", ())) and settings.groups == "auto":
        if len(ids) > 1:
            raise UserError(
                f"{path} has no groups, but the columns {some(ids)}. Set dataset.group_column to "
                "the one whose images must stay in one split, or set dataset.groups=none."
            )
        cells["group"] = table.column(table.header.index(ids[0]))
        notes.add(f"images that share {ids[0]} stay in one split. If not, set dataset.groups=none")
    pairs = zip(cells.get("label", ()), cells.get("split", ()), strict=False)
    if count := sum(bool(label) and split == UNLABELED for label, split in pairs):
        notes.add(f"{count:,} labels are not used, because their split in {path} is {UNLABELED}")
    resolve = partial(os.path.join, settings.root or path.parent)
    return _Columns(table, cells, notes).manifest(resolve, settings.encoding)


def read_unedited(path: Path, resolve: Callable[[str], str], encoding: str | None) -> Manifest:
    """Reads a dataset.csv that is exactly as it was written, without trimming any cell."""
    header, *rows = csv.reader(io.StringIO(read_bytes(path).decode(), newline=""))
    table = Table(str(path), ",", header, rows, list(range(2, len(rows) + 2)))
    cells = {title: table.column(at) for at, title in enumerate(header)}
    return _Columns(table, cells, Notes()).manifest(resolve, encoding)


def _column_positions(header: list[str], settings: DatasetSettings, table: str) -> dict[str, int]:
    """Finds the known columns. Settings such as `label_column` may name the user's own instead."""
    titles = list(map(plain, header))
    if twice := [title for title in _COLUMNS if titles.count(plain(title)) > 1]:
        raise UserError(f"{table} has two columns called {twice[0]}. Remove or rename one.")
    positions = {title: titles.index(plain(title)) for title in _COLUMNS if plain(title) in titles}
    for role, at in find_columns(header, settings, table).items():
        if chosen_name(settings, role) or at not in positions.values():
            positions[role] = at
    if settings.label_column and plain(settings.label_column) != "label":
        positions.pop("class_index", None)
    if not {"path", _NAME} <= positions.keys():
        raise UserError(f"{table} needs the columns path and {_NAME}. Restore its header.")
    return positions


def _keep_image_rows(table: Table, positions: dict[str, int], notes: Notes) -> None:
    """Drops remarks, totals and repeated rows."""
    identifying = [positions[title] for title in ("path", _NAME, "member") if title in positions]
    indices = [positions[x] for x in ("class_index", "label_set_index") if x in positions]
    keys: list[tuple[str, ...]] = []
    for line, row in zip(table.lines, table.rows, strict=True):
        row += [""] * (len(table.header) - len(row))
        path, name, *_ = key = tuple(row[at] for at in identifying)
        is_image = path.lower().endswith(IMAGE_SUFFIXES) or (path and any(key[1:]))
        is_image = is_image or is_image_file(Path(table.name).parent / path)
        if not (path or name) and any(row[at] for at in indices):  # a class without images
            keys.append((str(line),))
        else:
            keys.append(key if is_image and not path.startswith("# ") else ())
    used = itemgetter(*positions.values())
    table.keep_distinct(keys, lambda row, other: used(row) == used(other), notes)


class _Columns:
    """The columns of a dataset.csv, and their conversion into a manifest."""

    def __init__(self, table: Table, cells: _Cells, notes: Notes) -> None:
        self._name, self._delimiter, self._notes = table.name, table.delimiter, notes
        self._all = {title: _unescaped(column) for title, column in cells.items()}
        rows = [row for row, path in enumerate(cells["path"]) if path]
        self._lines = [table.lines[row] for row in rows]
        self._cells: _Cells = defaultdict(lambda: [""] * len(rows))
        self._cells |= {title: [column[row] for row in rows] for title, column in self._all.items()}

    def manifest(self, resolve: Callable[[str], str], encoding: str | None) -> Manifest:
        """Builds the manifest. `resolve` turns a cell of the path column into a file's path."""
        cells = self._cells
        if FROM_PYTHON in cells["path"]:
            raise UserError(
                f"{self._name} describes images that were given as Python objects, so it has no "
                "files to read. Give those objects as the data again, or save them as files."
            )
        names, seen = list(cells[_NAME]), set()
        for row, name in enumerate(names):  # a new row may have no name, or that of another row
            if not name or name in seen:
                names[row] = f"{cells['path'][row]}/{cells['member'][row]}".rstrip("/")
            seen.add(name)
        labels, order = self._labels()
        positions = np.stack([self._numbers("x"), self._numbers("y")], axis=1)
        positions[np.isnan(positions).any(axis=1)] = np.nan
        manifest = Manifest.of(
            _open_locations(self._locations(resolve), encoding, self._name),
            names,
            labels=self._checked(labels, "label"),
            label_sets=self._label_sets(),
            targets=self._numbers("target") if any(cells["target"]) else None,
            splits=self._splits(),
            positions=positions if any(cells["x"]) else None,
            **{column: self._checked(cells[x], x) for x, column in _GROUPS.items()},
        )
        hint = "Fill in its label column."
        if manifest.label_sets:
            hint = "If its label_set column holds the labels, set task=multilabel."
        manifest = replace(
            manifest,
            class_order=order,
            label_hint=None if labels else f"{self._name} has no class labels. {hint}",
            may_hold_tags=any(cells["label_separator"]),
        )
        return self._with_extra_rows_last(manifest).with_notes(self._notes)

    def _locations(self, resolve: Callable[[str], str]) -> list[Location]:
        locations, columns = [], (self._cells[x] for x in ("path", "member", "band_files"))
        for line, path, member, band_files in zip(self._lines, *columns, strict=True):
            path = resolve(path)
            try:
                rest = list(map(os.fspath, json.loads(band_files))) if band_files else []
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"{self._name}, line {line}: band_files is not a JSON list. Restore it."
                ) from error
            if member:
                locations.append(Location(path, [member, *rest]))
            else:
                beside = (os.path.join(os.path.dirname(path), file) for file in rest)
                locations.append(Location("", [path, *beside]))
        return locations

    def _numbers(self, title: str) -> np.ndarray:
        cells = self._cells[title]
        if not any(cells):
            return np.full(len(cells), np.nan)
        if self._delimiter == ",":
            with suppress(ValueError):  # these are usually still the numbers that Python wrote
                return np.array([cell or "nan" for cell in cells], np.float64)
        return parse_numbers(cells, self._delimiter, self._name, self._lines)

    def _splits(self) -> list[str] | None:
        cells = self._cells["split"]
        left_out = {cell for cell in set(cells) if plain(cell) == plain(LEFT_OUT)}
        given = ["" if cell in left_out else cell for cell in cells]
        splits = split_column(given, self._name, self._lines, self._notes)
        splits = [LEFT_OUT if x in left_out else own for x, own in zip(cells, splits, strict=True)]
        return None if set(splits) == {TRAIN} else splits

    def _checked(self, cells: list[str] | None, title: str) -> list[str] | None:
        """Warns of similar names. They are not merged, since folders `p7` and `P7` may differ."""
        if not cells or not any(cells):
            return None
        spellings = defaultdict(list)
        for name in sorted(set(cells)):
            spellings[identity(name)].append(name)
        if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
            self._notes.warn(f"{self._name}: these count as different in {title}: {some(alike)}")
        return cells

    def _saved_classes(self, title: str, index_title: str, is_set: bool) -> list[str]:
        """Recovers the class order by a vote, since a corrected label still has its old index."""
        votes = Counter[tuple[str, str]]()
        pairs = Counter(zip(self._all[title], self._all.get(index_title, ()), strict=False))
        for (cell, index), count in pairs.items():
            names, indices = (x.split(SEPARATOR) if is_set else [x] for x in (cell, index))
            if len(names) == len(indices):
                votes.update(dict.fromkeys(zip(names, map(identity, indices), strict=True), count))
        classes = dict[int, str]()
        for (name, index), _ in votes.most_common():
            if name and index.isdecimal() and name not in classes.values():
                classes.setdefault(int(index), name)
        return [classes[index] for index in sorted(classes)]

    def _labels(self) -> tuple[list[str] | None, list[str] | None]:
        """Returns the labels and the class order. Only labels that the user typed are cleaned."""
        if not any(cells := self._cells["label"]):
            return None, None
        saved = self._saved_classes("label", "class_index", is_set=False)
        known, labels = set(saved), cells
        if set(cells) - known - {"", "-1"}:
            spelt = {identity(name): name for name in saved}
            typed = ["" if cell in known else cell for cell in cells]
            typed = clean_names(typed, f"the labels of {self._name}", self._notes)
            typed = [spelt.get(identity(name), name) for name in typed]
            labels = [x if x in known else name for x, name in zip(cells, typed, strict=True)]
        new = set(labels) - known - {"", "-1"}
        if new and known:
            self._notes.add(f"{self._name} has new classes: {some(sorted(new))}")
        is_default = known <= set(labels) and saved == in_class_order(known)
        return labels, None if is_default else saved + in_class_order(new)

    def _label_sets(self) -> LabelSets | None:
        if not any(cells := self._cells["label_set"]):
            return None
        sets = LabelSets.of_cells(cells)
        order = self._saved_classes("label_set", "label_set_index", is_set=True)
        order += [name for name in sets.classes if name not in order]
        return sets.as_classes(order, {name: at for at, name in enumerate(order)})

    def _with_extra_rows_last(self, manifest: Manifest) -> Manifest:
        """Marks the rows of `dataset.unlabeled`, unless the user gave them a label or a split."""
        cells = self._cells
        if not any(cells["extra"]) or not manifest.splits:
            return manifest
        labels = zip(cells["label"], cells["target"], cells["label_set"], strict=True)
        is_extra = np.isin(manifest.splits, (UNLABELED, LEFT_OUT))
        is_extra &= [bool(x) and not any(y) for x, y in zip(cells["extra"], labels, strict=True)]
        return manifest.with_columns(is_extra=is_extra).take(np.argsort(is_extra, kind="stable"))


def _unescaped(cells: list[str]) -> list[str]:
    """Undoes what `write_csv` does to formulas and to file names that are not valid UTF-8."""
    if "'" in (text := "".join(cells)):
        cells = list(map(unescape_formula, cells))
    if "\\udc" in text:
        cells = [_ESCAPED_BYTE.sub(lambda code: chr(int(code[1], 16)), cell) for cell in cells]
    return cells


def _open_locations(locations: list[Location], encoding: str | None, table: str) -> SourceReader:
    """Returns a reader of the given images. `table` names their list in error messages."""
    # All tar files share one reader, and so do Parquet files, so that only one is open at a time.
    kind_of = cache(lambda path: next(filter(path.lower().endswith, SHARD_SUFFIXES), path))
    by_kind, order = defaultdict(list), defaultdict(list)
    for row, location in enumerate(locations):
        by_kind[kind := kind_of(location.container)].append(location)
        order[kind].append(row)
    try:
        readers = [_open_kind(kind, own, encoding) for kind, own in by_kind.items()]
    except KeyError as error:
        raise UserError(
            f"{table} lists {error.args[0]}, which does not exist. Correct the path and member "
            "columns, or remove the row."
        ) from error
    return CombinedReader(readers, np.argsort(list(chain(*order.values()))))


def _open_kind(kind: str, locations: list[Location], encoding: str | None) -> SourceReader:
    """Opens images in one kind of container. Raises KeyError for a missing one."""
    if not kind:
        bands = {at.members[0]: list(at.members) for at in locations if len(at.members) > 1}
        return FileReader("", [at.members[0] for at in locations], bands)
    # In arrays and tables, a member is `name/row`.
    origins = list(dict.fromkeys((x.container, x.members[0].rpartition("/")[0]) for x in locations))
    if os.path.basename(kind) in NAMED:
        whole = read_named(os.path.basename(kind), os.path.dirname(kind)).reader
    elif missing := [file for file in dict(origins) if not os.path.isfile(file)]:
        raise KeyError(missing[0])
    elif kind in TAR_SUFFIXES:
        return open_tar_members(locations)
    elif kind.lower().endswith(".zip"):
        return open_zip_members(locations, encoding)
    elif kind == ".parquet":
        whole = open_columns(origins)
    else:
        whole = open_arrays(kind, {name for _, name in origins})

    def key(at: Location) -> str:
        return f"{at.container}/{at.members[0]}" if kind == ".parquet" else at.members[0]

    row_of = {key(whole.locate(row)): row for row in range(len(whole))}
    return CombinedReader([whole], np.array([row_of[key(at)] for at in locations]))

"""Finds the header, the columns and the images of a list, even one from another computer."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple
from urllib.parse import unquote

from simclr.config.dataset import DatasetSettings
from simclr.ingest.files import EveryImage, stem_of
from simclr.ingest.groups import group_noun, is_stated
from simclr.ingest.splits import PLAIN_SPLITS, are_numbered_splits, parse_name, split_tables
from simclr.ingest.tables import (
    SAMPLE_ROWS,
    USUAL_NAMES,
    Score,
    Table,
    chosen_name,
    find_columns,
    likely_delimiter,
    plain,
    read_table,
)
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.io.files import unescape_formula
from simclr.io.workbooks import Sheets, refuse_uncomputed
from simclr.labels import as_cells, cell_of, identity, is_no_number

LISTS = "labels[]"  # the spare column that holds the lists of labels in JSON Lines
_TOTAL = re.compile(r"\b((sub)?totals?|sum|count|average|mean)\b[^./\\]*$", re.IGNORECASE)
_Lines = list[tuple[int, list[str]]]  # rows, each with its line number
_ABSOLUTE = re.compile(r"(\w+:|~)?/")
# The `.0` that pandas appends to a numeric id, and the prefix that Label Studio gives uploads.
_ADDED = re.compile(r"(?<=\d)\.0$|(?<=/)[0-9a-f]{8}-(?=[^/]*$)")
_NO_CLASS_NAME = re.compile(r"[\[{]|[+-]?\d*[.,]\d+$")  # a list, or a fraction
_URL = re.compile(r"\w\w+://|/.*\?\w+=")


class Finder:
    """Resolves paths, URLs and ids to paths under one root folder."""

    def __init__(
        self,
        is_file: Callable[[str], bool],
        list_folder: Callable[[str], Iterable[str]],
        list_all: Callable[[], Iterable[str]],
        suffixes: tuple[str, ...],
    ) -> None:
        self._is_file, self._list_folder, self._list_all = is_file, cache(list_folder), list_all
        self.suffixes = suffixes
        self.searches = False  # whether to search the whole root for a path that is not found
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._found_for: dict[str, str] = {}

    @classmethod
    def among(cls, names: Sequence[str], suffixes: tuple[str, ...]) -> "Finder":
        """Returns a finder that searches the given relative paths instead of the disk."""
        by_folder = defaultdict[str, list[str]](list)
        for name in names:
            folder, slash, file = name.rpartition("/")
            by_folder[folder + slash].append(file)
        return cls(set(names).__contains__, by_folder.__getitem__, lambda: names, suffixes)

    def path_score(self, cell: str) -> float:
        """Scores 2 for an existing file, 1.5 for an absolute image path, 1 for a relative one."""
        if self._is_file(path := self._path(cell)):
            return 2
        if not path.lower().endswith(self.suffixes):
            return 0
        return 1.5 if _ABSOLUTE.match(path) else 1

    def id_score(self, cell: str) -> float:
        """Scores 2 for the path of an existing image without its extension, and otherwise 0."""
        return 2 if self._with_extension(self._path(cell)) else 0

    def is_named_in(self, text: str) -> bool:
        """Whether the first lines of a text name any image, in whatever format."""
        return any(self._search(self._path(cell)) for cell in first_cells(text))

    def name(self, cell: str) -> str:
        """Returns the image's path from the root, or the cell's path if no image matches."""
        path = self._path(cell)
        if not path.lower().endswith(self.suffixes):
            found = [path] if self._is_file(path) else self._with_extension(path)
        elif self.searches or (_ABSOLUTE.match(path) and not self._list_folder(_folder(path))):
            found = [path] if self._is_file(path) else self._search(path)
        else:
            return path
        if len(found) > 1:
            raise UserError(
                f"{cell} may mean {' or '.join(found[:3])}. Give its folder and its extension, or "
                "set dataset.root to the right folder."
            )
        if found and _folder(self._found_for.setdefault(found[0], path)) != _folder(path):
            raise UserError(
                f"{some([self._found_for[found[0]], path])} would both be {found[0]}. Set "
                "dataset.root to the folder that holds them both."
            )
        return found[0] if found else path

    def _path(self, cell: str) -> str:
        if (written := unescape_formula(cell)) != cell and not self._is_file(cell):
            cell = written
        if _URL.match(cell) and not self._is_file(cell):
            pieces = map(unquote, re.split(r"[?&#]\w*=?", cell))
            cell = next((piece for piece in pieces if piece.lower().endswith(self.suffixes)), cell)
        path = cell.replace("\\", "/").removeprefix("./")
        if path.isascii():
            return path
        # macOS and other systems compose accents differently.
        spellings = (path, _composed(path), unicodedata.normalize("NFD", path))
        return next(filter(self._is_file, spellings), path)

    def _with_extension(self, path: str) -> list[str]:
        if (folder := _folder(path)) not in self._stems:
            stems = self._stems[folder] = defaultdict(list)
            for file in sorted(self._list_folder(folder)):
                if file.lower().endswith(self.suffixes):
                    stems[_composed(file.rpartition(".")[0])].append(folder + file)
        found = self._stems[folder].get(_composed(path.removeprefix(folder)), [])
        return self._search(path) if self.searches and not found else found

    def _search(self, path: str) -> list[str]:
        """Returns the images whose paths share the longest ending with `path`."""
        by_ending, folders = self._index
        parts = _composed(path).split("/")
        for start in range(len(parts)):
            if found := by_ending.get(ending := "/".join(parts[start:])):
                if ending in found:
                    return [ending]
                # A missing cat/5.jpg must not resolve to dog/5.jpg.
                is_missing = start and (len(found) > 1 or parts[start - 1] in folders)
                return [] if is_missing else found
        return self._search(own) if (own := _ADDED.sub("", path)) != path else []

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], set[str]]:
        """Maps each ending of a path, with or without extension, to images; and lists folders."""
        by_ending, folders = defaultdict[str, list[str]](list), set[str]()
        for name in self._list_all():
            parts = _composed(name).split("/")
            folders.update(parts[:-1])
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in {ending, stem_of(ending)}:
                    by_ending[key].append(name)
        return by_ending, folders


class Rows(NamedTuple):
    """The rows of a table that name images, column by column."""

    table: str
    names: list[str]
    by_role: dict[str, list[str]]  # the columns `label`, `target`, `split` and `group`, if found
    spare: dict[str, list[str]]  # the other columns, by name
    lines: list[int]
    delimiter: str
    conflict: str = ""  # says which rows give one image different labels


def read_rows(
    sheets: Sheets, name: str, finder: Finder, settings: DatasetSettings, notes: Notes
) -> Rows | None:
    """Reads the rows of a list that name images, on all its sheets. Returns None without any."""
    if len(sheets) == 1:
        return _read_sheet(next(iter(sheets.values())), name, finder, settings, notes)
    # Ids are tried second, because a count in a summary looks like the id of 1.png.
    with_paths = [x for x in sheets if any(map(finder.path_score, first_cells(sheets[x])))]
    parts, sheet_of = [], dict[str, str]()
    for title in with_paths or sheets:
        if rows := _read_sheet(sheets[title], f"{name} (sheet {title})", finder, settings, notes):
            if twice := [x for x in rows.names if sheet_of.setdefault(x, title) != title]:
                raise UserError(
                    f"the sheets {sheet_of[twice[0]]} and {title} of {name} both list {twice[0]}. "
                    "List each image on one sheet, or hide the sheet that is not to be read."
                )
            if split := PLAIN_SPLITS.get(title.strip().lower()):
                rows.by_role.setdefault("split", [split] * len(rows.names))
            parts.append(rows)
    return merge_rows(parts, list(sheet_of)) if parts else None


def _read_sheet(
    text: str, name: str, finder: Finder, settings: DatasetSettings, notes: Notes
) -> Rows | None:
    records = _json_lines(text, name, settings) if name.lower().endswith(".jsonl") else None
    above: _Lines = []  # titles and the header, before any image

    def table_by(score: Score) -> Table | None:
        table = records or read_table(text, name, likely_delimiter(text, score), score)
        if not records:
            is_image = (not row[0].startswith("# ") and any(map(score, row)) for row in table.rows)
            start = next((at for at, found in enumerate(is_image) if found), len(table.rows))
            above[:] = zip(table.lines[:start], table.rows[:start], strict=True)
            del table.lines[:start], table.rows[:start]
        return table if any(map(score, _first_cells(table))) else None

    table = table_by(finder.path_score)
    # Ids are tried second, because a label such as 1 looks like the id of 1.png.
    if has_ids := table is None:
        table = table_by(finder.id_score)
    is_found = table and (has_ids or 2 in map(finder.path_score, _first_cells(table)))
    if not is_found and settings.infer:
        finder.searches = True
        table = table or table_by(finder.id_score)
    if table is None:
        refuse_uncomputed(text.splitlines()[1:3], name)
        return None
    if not records:
        table.header, above = _header(table, above, settings)

    found = find_columns(table.header, settings, name)
    if "path" not in found:
        scores = [finder.path_score(cell) for cell in table.rows[0]]
        found["path"] = _id_column(table, finder) if has_ids else scores.index(max(scores))
    if not any(table.header):
        found = _guess_columns(table, found, settings) | found
    at = found.pop("path")
    early = {n: row for n, row in above if len(row) > at and (has_ids or finder.id_score(row[at]))}
    table.lines[:0], table.rows[:0] = early, early.values()
    keys = _image_keys(table, at, finder, has_ids)
    conflict = ""
    if isinstance(settings, EveryImage):
        keys = [key and (*key, str(row)) for row, key in enumerate(keys)]
    elif "label" in found:
        conflict = _join_labels(table, keys, found, notes)
    names = table.keep_distinct(keys, partial(_agree, table.header, found), notes)
    by_role = {role: list(map(unescape_formula, table.column(x))) for role, x in found.items()}
    unused = (x for x, title in enumerate(table.header) if title and x not in (at, *found.values()))
    spare = {table.header[position]: table.column(position) for position in unused}
    used = (x for title, x in spare.items() if group_noun(title) or "label" not in found)
    refuse_uncomputed(chain(names, *by_role.values(), *used), name)
    return Rows(name, names, by_role, spare, table.lines, table.delimiter, conflict)


def _join_labels(
    table: Table, keys: list[tuple[str, ...]], found: dict[str, int], notes: Notes
) -> str:
    """Gives each row of an image the labels of all its rows. Describes the first that differ."""
    rows_of, conflict, at = defaultdict(list), "", found["label"]
    if len(set(keys)) == len(keys):
        return conflict
    for row, key in enumerate(keys):
        rows_of[key].append(row)
    cells = table.column(at)
    for key, rows in rows_of.items():
        named = {identity(cells[row]): row for row in rows[::-1] if not is_no_number(cells[row])}
        if key and len(named) > 1 and not any(map(_NO_CLASS_NAME.match, named)):
            own = sorted(named.values())
            lines = f"lines {table.lines[own[0]]} and {table.lines[own[1]]}"
            conflict = conflict or f"{table.name}, {lines} disagree about the label of {key[0]}"
            for row in rows:
                table.rows[row] += [""] * (at + 1 - len(table.rows[row]))
                table.rows[row][at] = cell_of([cells[each] for each in own])
    if conflict:
        notes.add(f"{conflict}, so each image has the labels of all its rows")
    return conflict


def _json_lines(text: str, name: str, settings: DatasetSettings) -> Table:
    records, lines = [], []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{name}, line {number} is not a JSON object. Write one on each line.")
        records.append(record)
        lines.append(number)
    keys = list(dict.fromkeys(key for record in records for key in record))
    nested = {key for row in records for key in row if isinstance(row[key], list | dict)}
    wanted = (plain(settings.label_column),) if settings.label_column else USUAL_NAMES["label"]
    listed = next((key for key in keys if key in nested and plain(key) in wanted), None)
    keys = [key for key in keys if key not in nested]
    if listed and not any(isinstance(record.get(listed), dict) for record in records):
        keys.append(listed if settings.label_column else LISTS)
        for record in records:
            value = record.get(listed)
            record[keys[-1]] = cell_of(value) if isinstance(value, list) else value
    rows = [as_cells(map(record.get, keys)) for record in records]
    return Table(name, ",", keys, rows, lines)


def _first_cells(table: Table) -> list[str]:
    return [cell for row in table.rows[:SAMPLE_ROWS] for cell in row]


def _header(table: Table, above: _Lines, settings: DatasetSettings) -> tuple[list[str], _Lines]:
    """Finds the last row above the data that has a known column name, or else is as wide.

    Also returns the rows between that header and the data.
    """
    known = {name for names in USUAL_NAMES.values() for name in names}
    known |= {plain(name) for role in USUAL_NAMES if (name := chosen_name(settings, role))}
    for position, (_, row) in reversed(list(enumerate(above))):
        row = [row[0].lstrip("# "), *row[1:]]
        if known.intersection(map(plain, row)):
            return row, above[position + 1 :]
    last = above[-1][1] if above else []
    while last and not last[-1]:
        last = last[:-1]
    filled = max(position for row in table.rows for position, cell in enumerate(row) if cell) + 1
    # pandas numbers the columns of a table that has no names.
    is_header = len(last) >= filled > 1 and all(last[1:]) and not "".join(last).isdigit()
    return last if is_header else [""] * max(map(len, table.rows)), []


def _id_column(table: Table, finder: Finder) -> int:
    """Finds the column that names the most files. Row numbers can match too, so titles help."""
    name, header, sample = table.name, table.header, replace(table, rows=table.rows[:SAMPLE_ROWS])
    width = max(map(len, sample.rows))
    counts = [sum(map(finder.id_score, set(sample.column(at)))) for at in range(width)]
    likely = [at for at, count in enumerate(counts[: len(header)]) if 2 * count > max(counts)]
    titled = [at for at in likely if {"id", "name"} & set(parse_name(header[at]).words)]
    if len(chosen := titled or likely) != 1:
        choices = some([header[at] or at + 1 for at in chosen])
        raise UserError(f"{name} has no clear column of ids. Set dataset.path_column: {choices}.")
    return chosen[0]


def _guess_columns(
    table: Table, found: dict[str, int], settings: DatasetSettings
) -> dict[str, int]:
    """Guesses the split column and the label column of a table without a header."""
    name, guesses, spare = table.name, {}, []
    for position in range(max(map(len, table.rows))):
        cells = table.column(position)
        is_index = position < found["path"] and all(map(str.isdigit, cells))
        if position in found.values() or not any(cells):
            continue
        is_numbered = settings.infer and split_tables([name]) and are_numbered_splits(cells)
        if is_numbered or all(word and not core for _, word, core in map(parse_name, set(cells))):
            guesses["split"] = position
        elif not (is_index and len(set(cells)) == len(cells)):
            spare.append(position)
    if spare and not {"label", "target"} & found.keys() and settings.labels != "none":
        if len(spare) > 1:
            raise UserError(
                f"{name} has no header, so its label column is not clear. Add a header such as "
                f"path,label, or set dataset.label_column={spare[0] + 1}."
            )
        guesses["label"] = spare[0]
    return guesses


def _image_keys(table: Table, at: int, finder: Finder, has_ids: bool) -> list[tuple[str, ...]]:
    """Resolves the paths in the column `at`. Totals and remarks get an empty key."""
    paths = [finder.name(cell) for cell in table.column(at)]
    last_image = next((x for x in reversed(range(len(paths))) if finder.path_score(paths[x])), -1)

    def is_remark(row: int, path: str) -> bool:
        if path.lower().endswith(finder.suffixes):
            return path.startswith("# ")
        # Any word can be an id, but a row with an id has other cells too.
        is_alone = len(table.header) > 1 == sum(map(bool, table.rows[row]))
        is_no_path = is_alone if has_ids else not re.search(r"\.[A-Za-z]\w*$", path)
        is_footer = row > last_image >= 0 and is_no_path
        is_total = any(map(_TOTAL.search, table.rows[row][: at + 1]))
        return path.startswith("# ") or ((is_footer or is_total) and not finder.path_score(path))

    return [(path,) if path and not is_remark(row, path) else () for row, path in enumerate(paths)]


def _agree(header: list[str], found: dict[str, int], row: list[str], other: list[str]) -> bool:
    """Whether two rows agree in the columns in use, which include 0/1 columns if no label is."""
    used = set(found.values()) | {at for at, title in enumerate(header) if is_stated(title)}
    if not {"label", "target"} & found.keys():
        pairs = enumerate(zip(header, row, other, strict=False))
        used |= {at for at, (title, one, two) in pairs if title and {one, two} == {"0", "1"}}
    return all(row[at : at + 1] == other[at : at + 1] for at in used)


def merge_rows(parts: list[Rows], names: list[str], remedy: str = "Keep one.") -> Rows:
    """Merges tables into one with a row per name. Unlisted images get an empty row on line 0."""
    places: dict[str, tuple[Rows, int]] = {}
    for part in parts:
        for row, name in enumerate(part.names):
            first, at = places.setdefault(name, (part, row))
            roles = first.by_role.keys() & part.by_role.keys()
            if any(first.by_role[role][at] != part.by_role[role][row] for role in roles):
                raise UserError(
                    f"{first.table}, line {first.lines[at]} and {part.table}, line "
                    f"{part.lines[row]} disagree about {name}. {remedy}"
                )
    unlisted = Rows("", [], {}, {}, [0], ""), 0
    found = [places.get(name, unlisted) for name in names]

    def joined(columns: Callable[[Rows], dict[str, list[str]]]) -> dict[str, list[str]]:
        keys = dict.fromkeys(key for part in parts for key in columns(part))
        return {k: [columns(x)[k][at] if k in columns(x) else "" for x, at in found] for k in keys}

    by_role, spare = joined(lambda part: part.by_role), joined(lambda part: part.spare)
    lines = [part.lines[at] for part, at in found]
    table, conflict = some([x.table for x in parts]), max(part.conflict for part in parts)
    return Rows(table, names, by_role, spare, lines, parts[0].delimiter, conflict)


def first_cells(text: str) -> set[str]:
    """Returns the possible cells of a text's first lines, trying every delimiter."""
    lines, delimiters = text[:20_000].splitlines(), ('[,;\t|"]', '[,;\t|" ]')
    return {cell.strip() for line in lines for each in delimiters for cell in re.split(each, line)}


def _folder(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)

"""Finds the header, the columns and the rows of images in a list or a metadata file."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from simclr.config.dataset import DatasetSettings
from simclr.ingest.finder import Finder
from simclr.ingest.given_splits import are_numbered_splits, split_tables
from simclr.ingest.groups import is_stated
from simclr.ingest.split_names import parse_name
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
from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.io.files import unescape_formula
from simclr.io.notes import Notes
from simclr.labels import cell_of

LISTS = "labels[]"  # the spare column that holds the lists of labels in JSON Lines
_TOTAL = re.compile(r"\b((sub)?totals?|sum|count|average|mean)\b[^./\\]*$", re.IGNORECASE)
_Lines = list[tuple[int, list[str]]]  # rows, each with its line number


class Rows(NamedTuple):
    """The rows of a table that name images, column by column."""

    table: str
    names: list[str]
    by_role: dict[str, list[str]]  # the columns `label`, `target`, `split` and `group`, if found
    spare: dict[str, list[str]]  # the other columns, by name
    lines: list[int]
    delimiter: str


def read_rows(
    text: str, name: str, finder: Finder, settings: DatasetSettings, notes: Notes
) -> Rows | None:
    """Reads the rows of a list that name images. Returns None if there are none."""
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
    names = table.keep_distinct(keys, partial(_agree, table.header, found), notes)
    by_role = {role: list(map(unescape_formula, table.column(x))) for role, x in found.items()}
    unused = (x for x, title in enumerate(table.header) if title and x not in (at, *found.values()))
    spare = {table.header[position]: table.column(position) for position in unused}
    return Rows(name, names, by_role, spare, table.lines, table.delimiter)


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
    rows = [
        ["" if record.get(key) is None else str(record[key]).strip() for key in keys]
        for record in records
    ]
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

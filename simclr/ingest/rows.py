"""Finds the header, the columns and the rows of images in a list or a metadata file."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from simclr.config.dataset import DatasetSettings
from simclr.ingest.finder import Finder
from simclr.ingest.given_splits import are_numbered_splits, split_tables
from simclr.ingest.groups import is_stated
from simclr.ingest.split_names import parse_name
from simclr.ingest.tables import (
    SAMPLE_ROWS,
    USUAL_NAMES,
    Table,
    chosen_name,
    find_columns,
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

    def table_by(score: Callable[[str], float]) -> Table | None:
        table = records or read_table(text, name, score)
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
    header = table.above.pop()[1] if records else _header(table, settings)

    found = find_columns(header, settings, name)
    if "path" not in found:
        found["path"] = (
            _id_column(table, header, finder, name) if has_ids else _path_column(table, finder)
        )
    if not any(header):
        found = _guess_columns(table, found, name, settings) | found
    table, names = _image_rows(table, header, found, finder, has_ids, name, notes)
    spare = {
        title: _column(table, position)
        for position, title in enumerate(header)
        if title and position not in found.values()
    }
    by_role = {
        role: list(map(unescape_formula, _column(table, at)))
        for role, at in found.items()
        if role != "path"
    }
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
    return Table([(0, keys)], rows, lines, ",")


def _first_cells(table: Table) -> list[str]:
    return [cell for row in table.rows[:SAMPLE_ROWS] for cell in row]


def _column(table: Table, position: int) -> list[str]:
    return [row[position] if position < len(row) else "" for row in table.rows]


def _header(table: Table, settings: DatasetSettings) -> list[str]:
    """Returns the last row above the data that has a known column name, or else is as wide.

    The header and the rows above it are removed from `table.above`.
    """
    width, above = max(map(len, table.rows)), table.above[:]
    known = {name for names in USUAL_NAMES.values() for name in names}
    known |= {plain(name) for role in USUAL_NAMES if (name := chosen_name(settings, role))}
    for position, (_, row) in reversed(list(enumerate(above))):
        row = [row[0].lstrip("# "), *row[1:]]
        if known.intersection(map(plain, row)):
            del table.above[: position + 1]
            return row
    table.above.clear()
    last = above[-1][1] if above else []
    while last and not last[-1]:
        last = last[:-1]
    filled = max(position for row in table.rows for position, cell in enumerate(row) if cell) + 1
    # pandas numbers the columns of a table that has no names.
    if len(last) >= filled > 1 and all(last[1:]) and not "".join(last).isdigit():
        return last
    return [""] * width


def _path_column(table: Table, finder: Finder) -> int:
    scores = [finder.path_score(cell) for cell in table.rows[0]]
    return scores.index(max(scores))


def _id_column(table: Table, header: list[str], finder: Finder, name: str) -> int:
    """Finds the column that names the most files. Row numbers can match too, so titles help."""
    sample = table._replace(rows=table.rows[:SAMPLE_ROWS])
    width = max(map(len, sample.rows))
    counts = [sum(map(finder.id_score, set(_column(sample, at)))) for at in range(width)]
    likely = [at for at, count in enumerate(counts[: len(header)]) if 2 * count > max(counts)]
    titled = [at for at in likely if {"id", "name"} & set(parse_name(header[at]).words)]
    if len(chosen := titled or likely) != 1:
        choices = some([header[at] or at + 1 for at in chosen])
        raise UserError(f"{name} has no clear column of ids. Set dataset.path_column: {choices}.")
    return chosen[0]


def _guess_columns(
    table: Table, found: dict[str, int], name: str, settings: DatasetSettings
) -> dict[str, int]:
    """Guesses the split column and the label column of a table without a header."""
    guesses, spare = {}, []
    for position in range(max(map(len, table.rows))):
        cells = _column(table, position)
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


def _image_rows(
    table: Table,
    header: list[str],
    found: dict[str, int],
    finder: Finder,
    has_ids: bool,
    name: str,
    notes: Notes,
) -> tuple[Table, list[str]]:
    """Drops totals, remarks and repeated rows, and refuses rows that contradict each other."""
    at = found["path"]
    early = [
        (line, row)
        for line, row in table.above
        if len(row) > at and (has_ids or finder.id_score(row[at]))
    ]
    table = table._replace(
        rows=[row for _, row in early] + table.rows, lines=[line for line, _ in early] + table.lines
    )
    paths = [finder.name(cell) for cell in _column(table, at)]
    last_image = next(
        (row for row in reversed(range(len(paths))) if finder.path_score(paths[row])), -1
    )

    def is_remark(row: int) -> bool:
        path = paths[row]
        if path.lower().endswith(finder.suffixes):
            return path.startswith("# ")
        # Any word can be an id, but a row with an id has other cells too.
        is_alone = len(header) > 1 == sum(map(bool, table.rows[row]))
        is_no_path = is_alone if has_ids else not re.search(r"\.[A-Za-z]\w*$", path)
        is_footer = row > last_image >= 0 and is_no_path
        is_total = any(map(_TOTAL.search, table.rows[row][: at + 1]))
        return path.startswith("# ") or ((is_footer or is_total) and not finder.path_score(path))

    kept, first_rows, dropped = Table([], [], [], table.delimiter), dict[str, int](), []
    for position, (row, line, path) in enumerate(zip(table.rows, table.lines, paths, strict=True)):
        if not path or row == header or is_remark(position):
            dropped.append(line)
        elif any(row[len(header) :]):
            raise UserError(
                f"{name}, line {line} has more cells than the header. "
                f"Put quotes around values that hold {table.delimiter!r}."
            )
        elif (first := first_rows.setdefault(path, len(kept.rows))) == len(kept.rows):
            kept.rows.append(row)
            kept.lines.append(line)
        elif _agree(row, kept.rows[first], header, found):
            dropped.append(line)
        else:
            raise UserError(
                f"{name}, lines {kept.lines[first]} and {line} disagree about {path}. Keep one."
            )
    if dropped:
        notes.warn(
            f"{name}: skipped {len(dropped):,} rows with no new image, from line {dropped[0]}"
        )
    return kept, list(first_rows)


def _agree(row: list[str], other: list[str], header: list[str], found: dict[str, int]) -> bool:
    """Whether two rows agree in the columns in use, which include 0/1 columns if no label is."""
    used = {at for role, at in found.items() if role != "path"}
    used |= {at for at, title in enumerate(header) if is_stated(title)}
    if not {"label", "target"} & found.keys():
        pairs = enumerate(zip(header, row, other, strict=False))
        used |= {at for at, (title, one, two) in pairs if title and {one, two} == {"0", "1"}}
    return all(row[at : at + 1] == other[at : at + 1] for at in used)

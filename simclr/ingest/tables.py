"""Splits a CSV, TSV or plain list into rows, parses numbers, and finds columns by name."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.io.errors import UserError
from simclr.labels import is_no_number

_WHOLE_LINE = "\x1f"  # a delimiter that never occurs, so each line is one cell
_DELIMITERS = (",", ";", "\t", "|", " ", _WHOLE_LINE)
SAMPLE_ROWS = 200


class Table(NamedTuple):
    above: list[tuple[int, list[str]]]  # (line, cells) of titles and the header, before any image
    rows: list[list[str]]
    lines: list[int]
    delimiter: str


def read_table(text: str, name: str, path_score: Callable[[str], float]) -> Table:
    """Splits a list into rows, using the delimiter that yields the most image paths.

    `path_score` is 2 for a cell that names a file, less if it only looks like one, and else 0.
    """
    sample = [line for line in text[:200_000].splitlines() if line.strip()][:SAMPLE_ROWS]
    delimiter = max(
        _DELIMITERS, key=lambda candidate: _delimiter_score(sample, candidate, path_score)
    )
    table = Table([], [], [], delimiter)
    for line, cells in split_rows(text, name, delimiter, path_score):
        if table.rows or (not cells[0].startswith("# ") and any(map(path_score, cells))):
            table.rows.append(cells)
            table.lines.append(line)
        else:
            table.above.append((line, cells))
    return table


def split_rows(
    text: str, name: str, delimiter: str, path_score: Callable[[str], float]
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the stripped cells of each row that is not blank."""
    # The added line comes out as a row of its own, unless a quote is still open.
    lines = chain(io.StringIO(text, newline=None), ["\n"])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line, start, row = 1, 1, list[str]()
    try:
        for row in reader:
            line, start = start, reader.line_num + 1
            if start > line + 1 and _swallows_rows(row, delimiter, path_score):
                raise _open_quote(name, line)
            if any(cells := _stripped(row)):
                yield line, cells
    except csv.Error as error:  # a cell of over 128 KiB
        raise _open_quote(name, start) from error
    if row:
        raise _open_quote(name, line)


def _swallows_rows(row: list[str], delimiter: str, path_score: Callable[[str], float]) -> bool:
    """Whether a multi-line cell contains image rows, as it does between two stray quotes."""
    later = (line.split(delimiter) for cell in row for line in cell.split("\n")[1:])
    return any(path_score(cell) for cells in later for cell in _stripped(cells))


def _open_quote(name: str, line: int) -> UserError:
    return UserError(f'{name}, line {line}: a quote (") is not closed. Close it or remove it.')


def _stripped(row: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b\x1a") for cell in row]


def _delimiter_score(
    lines: list[str], delimiter: str, path_score: Callable[[str], float]
) -> tuple[float, bool]:
    """Scores how well a delimiter isolates image paths. Ties go to a consistent row width."""
    readers = (
        csv.reader([line[:20_000]], delimiter=delimiter, skipinitialspace=True) for line in lines
    )
    rows = [_stripped(next(reader)) for reader in readers]
    scores = [max(map(path_score, cells)) for cells in rows]
    widths = {len(cells) for cells, score in zip(rows, scores, strict=True) if score}
    return sum(scores), widths == {1} if delimiter == _WHOLE_LINE else min(widths, default=1) > 1


def parse_numbers(
    cells: Sequence[str], delimiter: str, table: str, lines: Sequence[int]
) -> np.ndarray:
    """Parses a numeric column, inferring the decimal mark from its unambiguous cells."""
    cells = [re.sub(r"[\s'’]", "", cell).replace("−", "-") for cell in cells]
    ambiguous = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    marks = {_decimal_mark(cell) for cell in cells if not ambiguous.fullmatch(cell)} - {""}
    if not marks:
        # Without other evidence, accept only the decimal mark that goes with the file's delimiter.
        for cell, line in zip(cells, lines, strict=True):
            if ambiguous.fullmatch(cell) and ("," in cell) != (delimiter == ";"):
                raise UserError(
                    f"{table}, line {line}: {cell} may be a fraction or thousands. "
                    "Save the column without thousands separators, or with a fourth decimal."
                )
        marks = {"," if delimiter == ";" else "."}
    decimal, thousands = (",", r"\.") if marks == {","} else (r"\.", ",")
    whole = rf"(\d{{1,3}}({thousands}\d{{3}})+|\d*)"
    pattern = re.compile(rf"[+-]?(?=.?\d){whole}({decimal}\d*)?([eE][+-]?\d{{1,2}})?")
    numbers = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if is_no_number(cell):
            continue
        if not pattern.fullmatch(cell):
            raise UserError(
                f"{table}, line {lines[row]}: the target {cell!r} is not a number like the others. "
                "Correct it, or set dataset.label_column if the column holds classes."
            )
        numbers[row] = float(re.sub(thousands, "", cell).replace(",", "."))
    return numbers


def _decimal_mark(cell: str) -> str:
    marks = re.findall(r"[.,]", cell)
    if not marks:
        return ""
    repeated = marks.count(marks[-1]) > 1  # so it separates thousands
    return {".": ",", ",": "."}[marks[-1]] if repeated else str(marks[-1])


USUAL_NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img"),
    "label": ("label", "class", "category", "labels", "classname", "finelabel"),
    "target": ("target", "value"),
    "split": ("split", "subset", "partition", "set"),
    "group": ("group", "groupid", "patient", "patientid", "slide", "slideid"),
}


class MissingColumnError(UserError):
    key: str  # the setting that names the missing column


def plain(name: str) -> str:
    """Reduces a column name to a form that ignores case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def chosen_name(settings: DatasetSettings, role: str) -> str | None:
    name: str | None = getattr(settings, f"{role}_column")
    return name


def find_columns(header: Sequence[str], settings: DatasetSettings, table: str) -> dict[str, int]:
    """Maps each role, such as `label`, to its column index. Names in the settings come first.

    A table may have several group columns, so only one that the settings name is returned here.
    """
    names, found = [plain(name) for name in header], {}
    for role in USUAL_NAMES:
        if (name := chosen_name(settings, role)) is None:
            continue
        if plain(name) in names:
            found[role] = names.index(plain(name))
        elif name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(names):
            found[role] = int(name) - 1
        else:
            choices = ", ".join(filter(None, header)) or f"1 to {len(names)}"
            error = MissingColumnError(
                f"{table} has no column {name}. Set dataset.{role}_column to: {choices}."
            )
            error.key = f"{role}_column"
            raise error
    for role, usual in USUAL_NAMES.items():
        name = next((name for name in usual if name in names), None)
        if role in (*found, "group") or name is None or names.index(name) in found.values():
            continue
        if names.count(name) > 1:
            raise UserError(
                f"{table} has two columns called {name}. Set dataset.{role}_column to the "
                "number of the right one."
            )
        found[role] = names.index(name)
    return found

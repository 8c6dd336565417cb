"""Splits a CSV, TSV or plain list into a header and rows, however it was saved."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simclr._errors import UserError
from simclr._files import read_text

_WHOLE_LINE = "\x1f"  # a delimiter that no line holds
_DELIMITERS = (",", ";", "\t", "|", " ", _WHOLE_LINE)
_SAMPLE_ROWS = 200
MISSING = {"", "na", "n/a", "nan", "null", "#n/a"}


class Table(NamedTuple):
    above: list[list[str]]  # rows before the first image: titles, and perhaps a header
    rows: list[list[str]]
    lines: list[int]
    delimiter: str


def read_table(path: Path, path_score: Callable[[str], int]) -> Table:
    """`path_score` is 2 for a cell that names a file, 1 if it only looks so, and else 0."""
    text = read_text(path)
    delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(text, candidate, path_score))
    table = Table([], [], [], delimiter)
    try:
        for line, cells in _rows(text, delimiter):
            if table.rows or _starts_data(cells, path_score):
                table.rows.append(cells)
                table.lines.append(line)
            else:
                table.above.append(cells)
    except csv.Error as error:
        raise UserError(f"{path} is not a readable table: {error}. Check its quotes.") from error
    return table


def _starts_data(cells: list[str], path_score: Callable[[str], int]) -> bool:
    return not cells[0].startswith("# ") and any(map(path_score, cells))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip().strip("\ufeff\u200b\x1a") for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _fitness(text: str, delimiter: str, path_score: Callable[[str], int]) -> tuple[int, bool]:
    """The right delimiter cuts out the most real paths. A list with none is read line by line."""
    try:
        rows = [cells for _, cells in islice(_rows(text[:200_000], delimiter), _SAMPLE_ROWS)]
    except csv.Error:
        return -1, False
    scores = [max(map(path_score, cells)) for cells in rows]
    widths = {len(cells) for cells, score in zip(rows, scores, strict=True) if score}
    return sum(scores), widths == {1} if delimiter == _WHOLE_LINE else min(widths, default=1) > 1


def parse_numbers(
    cells: Sequence[str], delimiter: str, table: str, lines: Sequence[int]
) -> np.ndarray:
    """One decimal mark for the whole column, taken from the cells that leave no doubt."""
    cells = [re.sub(r"[\s'’]", "", cell).replace("−", "-") for cell in cells]
    doubtful = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    marks = {_decimal_mark(cell) for cell in cells if not doubtful.fullmatch(cell)} - {""}
    if not marks:
        # With nothing else to go by, only a point in a file without semicolons is safe.
        for cell, line in zip(cells, lines, strict=True):
            if doubtful.fullmatch(cell) and ("," in cell) != (delimiter == ";"):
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
        if cell.lower() in MISSING:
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

"""Splits a CSV, TSV or plain list into rows, parses its cells, and finds columns by name."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.io.console import Notes
from simclr.io.errors import UserError
from simclr.labels import is_no_number, tidy

_WHOLE_LINE = "\x1f"  # a delimiter that never occurs, so each line is one cell
_DELIMITERS = (",", ";", "\t", "|", " ", _WHOLE_LINE)
SAMPLE_ROWS = 200
_YES = ("true", "t", "yes", "y", "x", "✓", "✔", "✅", "☑", "×", "wahr", "vrai", "verdadero")
_NO = ("false", "f", "no", "n", "-", "–", "☐", "falsch", "faux", "falso")
EMPTY, MINUS_ONE, _OTHER = -1, -2, -3  # the marks of cells that say neither yes (1) nor no (0)
# It is 2 for a cell that names a file, less for one that only looks like it, and otherwise 0.
Score = Callable[[str], float]


@dataclass
class Table:
    """The cells of a text file, row by row."""

    name: str
    delimiter: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # the line on which each row starts

    def column(self, position: int) -> list[str]:
        return [row[position] if position < len(row) else "" for row in self.rows]

    def keep_distinct(
        self, keys: list[tuple[str, ...]], agree: Callable[..., bool], notes: Notes
    ) -> list[str]:
        """Keeps the first row of each key, and refuses a later one that does not `agree` with it.

        A key starts with the row's path, or is empty to drop the row. Returns the kept paths.
        """
        firsts, dropped = dict[tuple[str, ...], int](), []
        for index, (key, row, line) in enumerate(zip(keys, self.rows, self.lines, strict=True)):
            if not key or row == self.header:
                dropped.append(line)
            elif any(row[len(self.header) :]):
                raise UserError(
                    f"{self.name}, line {line} has more cells than the header. "
                    f"Put quotes around values that hold {self.delimiter!r}."
                )
            elif (first := firsts.setdefault(key, index)) != index:
                if not agree(row, self.rows[first]):
                    lines = f"lines {self.lines[first]} and {line}"
                    raise UserError(f"{self.name}, {lines} disagree about {key[0]}. Keep one.")
                dropped.append(line)
        if count := len(dropped):
            notes.warn(
                f"{self.name}: skipped {count:,} rows with no new image, from line {dropped[0]}"
            )
        self.rows = [self.rows[index] for index in firsts.values()]
        self.lines = [self.lines[index] for index in firsts.values()]
        return [key[0] for key in firsts]


def likely_delimiter(text: str, path_score: Score) -> str:
    """Returns the delimiter that best isolates image paths. Ties go to a consistent row width."""
    sample = [line[:20_000] for line in text[:200_000].splitlines() if line.strip()][:SAMPLE_ROWS]

    def quality(delimiter: str) -> tuple[float, bool]:
        readers = (csv.reader([x], delimiter=delimiter, skipinitialspace=True) for x in sample)
        rows = [_stripped(next(reader)) for reader in readers]
        scores = [max(map(path_score, cells)) for cells in rows]
        widths = {len(cells) for cells, score in zip(rows, scores, strict=True) if score}
        is_even = widths == {1} if delimiter == _WHOLE_LINE else min(widths, default=1) > 1
        return sum(scores), is_even

    return max(_DELIMITERS, key=quality)


def read_table(text: str, name: str, delimiter: str, path_score: Score) -> Table:
    """Splits a text into rows of stripped cells. Blank rows are left out, and no header is set."""
    # The added line comes out as a row of its own, unless a quote is still open.
    lines = [*io.StringIO(text, newline=None), "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    table, line = Table(name, delimiter), 1
    with suppress(csv.Error):  # an open quote has made a cell of over 128 KiB
        for row in reader:
            if reader.line_num > line:  # between two stray quotes, a cell holds rows of images
                later = (x.split(delimiter) for cell in row for x in cell.split("\n")[1:])
                has_images = any(path_score(x) for cells in later for x in _stripped(cells))
                if has_images or reader.line_num == len(lines):
                    break
            if any(cells := _stripped(row)):
                table.rows.append(cells)
                table.lines.append(line)
            line = reader.line_num + 1
        else:
            return table
    raise UserError(f'{name}, line {line}: a quote (") is not closed. Close it or remove it.')


def _stripped(row: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b\x1a") for cell in row]


def parse_numbers(
    cells: Sequence[str], delimiter: str, table: str, lines: Sequence[int]
) -> np.ndarray:
    """Parses a numeric column, inferring the decimal mark from its unambiguous cells."""
    cells = [re.sub(r"[\s'’]", "", cell).replace("−", "-") for cell in cells]
    ambiguous = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    found = (re.findall(r"[.,]", cell) for cell in cells if not ambiguous.fullmatch(cell))
    opposite = {".": ",", ",": "."}  # a mark that is repeated separates thousands
    marks = {opposite[own[-1]] if own[-1] in own[:-1] else own[-1] for own in found if own}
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
    return getattr(settings, f"{role}_column")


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


def column_marks(cells: Sequence[str]) -> np.ndarray | None:
    """Parses cells as 1 for yes and 0 for no. Returns None unless most filled cells are either."""
    counts = Counter(cells)
    known = {cell: mark_of(cell) for cell in counts}
    weights = {EMPTY: 0, _OTHER: -1}
    if sum(count * weights.get(known[cell], 1) for cell, count in counts.items()) <= 0:
        return None
    if {"f", "m"} <= {cell.lower() for cell in counts}:  # F means female here, not false
        return None
    return np.array([known[cell] for cell in cells], np.int8)


def mark_of(cell: str, yes: Sequence[str] = _YES, no: Sequence[str] = _NO) -> int:
    word = tidy(cell).lower().removesuffix("\ufe0f")
    if is_no_number(cell) or not word:
        return EMPTY
    if word in (*yes, *no):
        return int(word in yes)
    try:
        return {0.0: 0, 1.0: 1, -1.0: MINUS_ONE}.get(float(word.replace(",", ".")), _OTHER)
    except ValueError:
        return _OTHER

"""Reads Excel workbooks as the CSV text that Excel would save."""

import csv
import io
import warnings
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from simclr.io.console import Note
from simclr.io.errors import UserError, first_line
from simclr.io.files import decode_text, read_bytes

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNCOMPUTED = "#UNCOMPUTED!"  # stands for a formula that was saved without its result
Sheets = dict[str, str]  # the text of each sheet, by title. A text file has one, titled ""


def read_sheets(path: Path, encoding: str | None, notes: list[Note] | None = None) -> Sheets:
    try:
        return sheets_of(read_bytes(path), str(path), encoding, notes)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def sheets_of(content: bytes, name: str, encoding: str | None, notes: list[Note] | None) -> Sheets:
    if not name.lower().endswith(WORKBOOK_SUFFIXES):
        return {"": decode_text(content, name, encoding, notes)}
    try:
        return _visible_sheets(content)
    except Exception as error:  # openpyxl passes on the errors of its zip and XML parsers
        raise UserError(
            f"cannot read {name}: {first_line(error)}. Save it as .xlsx, without a password."
        ) from error


@lru_cache(maxsize=1)
def _visible_sheets(content: bytes) -> Sheets:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # about styles and drop-down lists
        book, formulas = (load_workbook(io.BytesIO(content), data_only=x) for x in (True, False))
    texts = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        rows = [list(map(_shown, *pair)) for pair in zip(sheet, formulas[sheet.title], strict=True)]
        for merged in sheet.merged_cells.ranges:  # a merged cell holds for each of its rows
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        texts[sheet.title] = csv_text(rows)
    return texts


def _shown(cell: Any, formula: Any) -> str:
    if (value := cell.value) is None:
        return _UNCOMPUTED if (formula.data_type, cell.data_type) == ("f", "n") else ""
    if cell.data_type == "n":  # the format 000 shows 7 as 007
        width = 0 if cell.number_format.strip("0") else len(cell.number_format)
        return (f"{value:.15g}" if isinstance(value, float) else str(value)).zfill(width)
    return str(value).removesuffix(" 00:00:00" if cell.is_date else "")


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    """Writes one line for each row, so that a message's line number is that of the row."""
    lines = ([cell.replace("\n", " ").replace("\r", " ") for cell in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(lines)
    return text.getvalue()


def refuse_uncomputed(cells: Iterable[str], name: object) -> None:
    if any(_UNCOMPUTED in cell for cell in cells):
        raise UserError(f"{name} has formulas without results. Open it in Excel, and save it.")

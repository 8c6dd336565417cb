"""CSV files whose text a spreadsheet will not run as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from simclr._files import atomic

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*(\s*[=+\-@＝＋－＠]|[\t\r])")


def as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def as_written(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # All text is quoted, since some spreadsheets also split at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        (csv.writer(file) if all(map(str.isidentifier, header)) else writer).writerow(header)
        writer.writerows(map(as_text, row) for row in rows)

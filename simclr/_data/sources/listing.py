"""A CSV, TSV or plain list of image paths, with optional columns."""

import os
import re
import unicodedata
from pathlib import Path

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, warn
from simclr._data.sources.catalog import IMAGE_SUFFIXES, SPLIT_NAMES, Catalog
from simclr._data.sources.columns import USUAL_NAMES, chosen_name, find_columns, plain, split_column
from simclr._data.sources.delimited import MISSING, Table, parse_numbers, read_table
from simclr._data.sources.folder import catalog_of_files
from simclr._errors import UserError

_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)([.,]0+)?")


def read_listing(path: Path, settings: DatasetSettings) -> Catalog:
    root = Path(settings.root).expanduser() if settings.root else path.parent

    def path_score(cell: str) -> int:
        if os.path.isfile(os.path.join(root, _relative_path(cell, root))):
            return 2
        return int(cell.lower().endswith(IMAGE_SUFFIXES))

    table = read_table(path, path_score)
    if not table.rows:
        raise UserError(
            f"{path} lists no images. Each row needs a file's path with its extension, "
            f"relative to {root} (or set dataset.root)."
        )
    header = _header(table, settings)
    found = find_columns(header, settings, str(path))
    if "path" not in found:
        scores = [path_score(cell) for cell in table.rows[0]]
        found["path"] = scores.index(max(scores))
    if not any(header):
        found = _guess_columns(table, found, path) | found
    table = _without_repeats(table, header, found, path)

    cells = {role: _column(table, position) for role, position in found.items()}
    names = [_relative_path(cell, root) for cell in cells["path"]]
    splits = split_column(cells["split"], str(path), table.lines) if "split" in cells else None
    catalog = catalog_of_files(root, names, None, splits)
    catalog.groups = cells.get("group")
    labels, targets = cells.get("label"), cells.get("target")
    if labels is None and targets and not settings.target_column and not _mostly_numbers(targets):
        labels, targets = targets, None
    elif targets is None and labels and not settings.label_column and _has_fractions(labels):
        labels, targets = None, labels
    if labels:
        catalog.labels = _class_names(labels)
    if targets:
        catalog.targets = parse_numbers(targets, table.delimiter, str(path), table.lines)
    return catalog


def _relative_path(cell: str, root: Path) -> str:
    name = cell.replace("\\", "/").removeprefix("./")
    if name.isascii():
        return name
    # macOS and other systems compose accents differently.
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((text for text in spellings if os.path.exists(os.path.join(root, text))), name)


def _column(table: Table, position: int) -> list[str]:
    return [row[position] if position < len(row) else "" for row in table.rows]


def _header(table: Table, settings: DatasetSettings) -> list[str]:
    """The last row above the data that names a column, or else one as wide as the data."""
    width = max(map(len, table.rows))
    known = {name for names in USUAL_NAMES.values() for name in names}
    known |= {plain(name) for role in USUAL_NAMES if (name := chosen_name(settings, role))}
    for row in reversed(table.above):
        row = [row[0].lstrip("# "), *row[1:]]
        if known.intersection(map(plain, row)):
            return row
    last = table.above[-1] if table.above else []
    # pandas numbers the columns of a table that has no names.
    if width > 1 and len(last) == width and all(last[1:]) and not "".join(last).isdigit():
        if not settings.label_column and not settings.target_column:
            notice(f"no column among {', '.join(last)} is a label; set dataset.label_column if so")
        return last
    return [""] * width


def _guess_columns(table: Table, found: dict[str, int], path: Path) -> dict[str, int]:
    """Without a header: split names are the split, and one further column is the label."""
    guesses, spare = {}, []
    for position in range(max(map(len, table.rows))):
        cells = _column(table, position)
        is_index = position < found["path"] and all(map(str.isdigit, cells))
        if position in found.values() or not any(cells):
            continue
        if all(cell.lower() in SPLIT_NAMES for cell in cells):
            guesses["split"] = position
        elif not (is_index and len(set(cells)) == len(cells)):
            spare.append(position)
    if spare and not {"label", "target"} & found.keys():
        if len(spare) > 1:
            raise UserError(
                f"{path} has no header, so its label column is not clear. Add a header such as "
                f"path,label, or set dataset.label_column={spare[0] + 1}."
            )
        guesses["label"] = spare[0]
    return guesses


def _without_repeats(table: Table, header: list[str], found: dict[str, int], path: Path) -> Table:
    """Drops rows without a path and repeats of the header or of a row. Refuses conflicts."""
    kept, first_rows, dropped = Table([], [], [], table.delimiter), dict[str, int](), []
    for row, line, name in zip(table.rows, table.lines, _column(table, found["path"]), strict=True):
        if any(row[len(header) :]):
            raise UserError(
                f"{path}, line {line} has more cells than the header. "
                f"Put quotes around values that hold {table.delimiter!r}."
            )
        if not name or row == header or name.startswith("# "):
            dropped.append(line)
        elif (first := first_rows.setdefault(name, len(kept.rows))) == len(kept.rows):
            kept.rows.append(row)
            kept.lines.append(line)
        elif all(row[at : at + 1] == kept.rows[first][at : at + 1] for at in found.values()):
            dropped.append(line)
        else:
            raise UserError(
                f"{path}, lines {kept.lines[first]} and {line} disagree about {name}. Keep one."
            )
    if dropped:
        warn(f"{path}: passed over {len(dropped):,} rows with no new path, from line {dropped[0]}")
    return kept


def _mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(bool(re.search(r"^\W*\d", cell)) for cell in filled) > len(filled)


def _has_fractions(cells: list[str]) -> bool:
    filled = {cell for cell in cells if cell.lower() not in MISSING}
    return all(map(_NUMBER.fullmatch, filled)) and not all(map(_WHOLE_NUMBER.fullmatch, filled))


def _class_names(cells: list[str]) -> list[str]:
    """Among numbers, 1.0 is class 1, and NaN is no label. Words stay as they are."""
    distinct = set(cells)
    numbers = {cell: _WHOLE_NUMBER.fullmatch(cell) for cell in distinct}
    if all(match or cell.lower() in MISSING for cell, match in numbers.items()):
        names = {cell: m[1] if m else "" for cell, m in numbers.items()}
    else:
        names = {cell: unicodedata.normalize("NFC", cell) for cell in distinct}
        if len({name.casefold() for name in names.values()}) < len(set(names.values())):
            warn("some class names differ only in letter case; they count as different classes")
    return [names[cell] for cell in cells]

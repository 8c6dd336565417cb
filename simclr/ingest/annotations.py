"""Reads lists of images, and turns a table's columns into labels, splits, groups and positions."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.bands import band_sets, joined_bands
from simclr.ingest.companions import second_copies
from simclr.ingest.finder import Finder, first_cells
from simclr.ingest.given_splits import split_column, splits_among, splits_of_paths
from simclr.ingest.groups import group_noun, is_stated
from simclr.ingest.labels import LabelSets, is_no_number, known_separator, set_labels, tidy
from simclr.ingest.rows import LISTS, Rows, read_rows
from simclr.ingest.split_names import PLAIN_SPLITS
from simclr.ingest.tables import parse_numbers, plain
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError
from simclr.io.files import open_regular, read_text, unescape_formula
from simclr.manifest import (
    IMAGE_SUFFIXES,
    UNLABELED,
    Manifest,
    list_files,
    manifest_of_files,
)

_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_MULTILABEL = "task=multilabel"
_ZERO_DECIMALS = re.compile(r"[+-]?\d+[.,]0+")


def annotate(manifest: Manifest, rows: Rows, settings: DatasetSettings) -> Manifest:
    """Sets what the table has, for a manifest with the same rows."""
    cells, spare = rows.by_role, set_splits_and_places(manifest, rows, settings)
    if settings.labels == "none":
        return manifest
    labels, targets = cells.get("label"), cells.get("target")
    if (
        labels is None
        and targets
        and not settings.target_column
        and (not _mostly_numbers(targets) or known_separator(targets, settings))
    ):
        labels, targets = targets, None
    elif labels and not known_separator(labels, settings):
        may_be_targets = targets is None and not settings.label_column
        labels, fractions = _classes_or_fractions(labels, rows, may_be_targets)
        targets = targets or fractions
    if labels:
        set_labels(manifest, labels, rows.table, settings)
    if targets:
        manifest.targets = parse_numbers(targets, rows.delimiter, rows.table, rows.lines)
    if not labels and not targets:
        label_by_columns(manifest, spare, rows.table)
    if LISTS in rows.spare:
        manifest.label_sets = LabelSets.of_cells(rows.spare[LISTS])
        manifest.label_hint = several_hint(rows.table)
    return manifest


def set_splits_and_places(
    manifest: Manifest, rows: Rows, settings: DatasetSettings
) -> dict[str, list[str]]:
    """Sets the splits, the columns of groups and the positions. Gives the columns left over."""
    cells, spare = rows.by_role, rows.spare
    if "split" in cells:
        manifest.splits = split_column(
            cells["split"], rows.table, rows.lines, settings.split_column
        )
    elif settings.infer and settings.layout != "classes":
        has_labels = bool({"label", "target"} & cells.keys())
        manifest.splits, used = splits_among(spare, rows.table, has_labels, manifest.splits)
        spare = {title: column for title, column in spare.items() if title not in used}
    manifest.group_columns = manifest.group_columns | {
        title: list(map(unescape_formula, column))
        for title, column in spare.items()
        if group_noun(title)
    }
    if settings.group_column and "group" in cells:
        manifest.group_columns[settings.group_column] = cells["group"]
    if manifest.positions is None:
        manifest.positions = _positions_among(spare, rows.delimiter, rows.table, rows.lines)
    return {title: column for title, column in spare.items() if not is_stated(title)}


def _positions_among(
    columns: Mapping[str, Sequence[str]], delimiter: str, table: str, lines: Sequence[int]
) -> np.ndarray | None:
    """The columns x and y. They may mean something else, so they are never refused."""
    by_name = {plain(name): cells for name, cells in columns.items()}
    pair = [by_name[name] for name in "xy" if name in by_name]
    if len(pair) < 2 or not all(map(_mostly_numbers, pair)):
        return None
    try:
        positions = np.stack([parse_numbers(cells, delimiter, table, lines) for cells in pair], 1)
    except UserError:
        warn(f"the columns x and y of {table} are not all plain numbers, so they give no positions")
        return None
    positions[np.isnan(positions).any(axis=1)] = np.nan
    return positions


def label_by_columns(
    manifest: Manifest, columns: Mapping[str, Sequence[str]], table: str, unread: Sequence[str] = ()
) -> None:
    """Takes the labels from a column for each class. `unread` columns are named in the hint."""
    manifest.labels, manifest.label_hint = _labels_among(columns, table, unread)
    marked = dict(columns)
    if manifest.positions is not None and np.nanmax(manifest.positions, initial=0) > 1:
        marked = {name: cells for name, cells in marked.items() if plain(name) not in ("x", "y")}
    manifest.label_sets = sets = LabelSets.of_columns(marked, table)
    if sets and not manifest.labels and _MULTILABEL not in (manifest.label_hint or ""):
        hint = f"If the columns {some(sets.classes)} are classes, set {_MULTILABEL}."
        manifest.label_hint = f"{manifest.label_hint or ''} {hint}".lstrip()


def several_hint(table: str) -> str:
    return (
        f"{table} has a list of labels for each image. Set {_MULTILABEL}, or set "
        "dataset.label_column to another column."
    )


def _labels_among(
    columns: Mapping[str, Sequence[str]], table: str, unread: Sequence[str]
) -> tuple[list[str] | None, str | None]:
    """The labels that a 0/1 column for each class gives, or else a hint at where they may be."""
    counts = {name: Counter(cells) for name, cells in columns.items() if any(cells)}
    flags = {name: _flags(columns[name], counts[name]) for name in counts}
    labels, problem = _one_hot({name: found for name, found in flags.items() if found.size}, table)
    if labels:
        return labels, None
    if problem:
        if _MULTILABEL not in problem:
            warn(f"no labels are used: {problem}")
        return None, problem
    likely = sorted(counts, key=lambda name: (len(counts[name]) < 2, len(counts[name])))
    if not (likely := likely + [name for name in unread if name not in counts]):
        return None, None
    return None, f"If {table} has them in a column ({some(likely, 8)}), set dataset.label_column."


def _flags(cells: Sequence[str], counts: Counter[str]) -> np.ndarray:
    """Each cell as 0, 1, or -1 for anything else. Empty unless most cells are 0 or 1."""

    def flag(cell: str) -> int:
        if is_no_number(cell) or cell.lower() in ("true", "false"):
            return int(cell.lower() == "true")
        try:
            return {0.0: 0, 1.0: 1}.get(float(cell.replace(",", ".")), -1)
        except ValueError:
            return -1

    known = {cell: flag(cell) for cell in counts}
    filled = [(known[cell], count) for cell, count in counts.items() if not is_no_number(cell)]
    if sum(count if value >= 0 else -count for value, count in filled) <= 0:
        return np.empty(0, np.int8)
    return np.array([known[cell] for cell in cells], np.int8)


def _one_hot(flags: dict[str, np.ndarray], table: str) -> tuple[list[str] | None, str | None]:
    """The labels, or what is wrong with columns that look as if they held them."""
    names = [name for name, column in flags.items() if column.min() >= 0]
    if not names or len(flags) < 2:
        return None, None
    marked = np.stack([flags[name] for name in names])
    ones = marked.sum(axis=0)
    if several := int((ones > 1).sum()):
        return None, (
            f"{table} has several ones among {some(names)} in {several:,} rows. Set "
            f"{_MULTILABEL}, or set dataset.label_column to one of those columns."
        )
    for name in flags.keys() - names:
        if not ones[flags[name] == 1].any():  # so it is one of the classes
            return None, f"The column {name} of {table} has cells other than 0 and 1; correct them."
    if len(names) < 2 or 2 * ones.sum() <= len(ones):  # rare ones are remarks, such as `blurred`
        return None, None
    notice(f"{table} has a column for each class: {some(names)}")
    names = ["" if PLAIN_SPLITS.get(name.lower()) == UNLABELED else tidy(name) for name in names]
    firsts = zip(marked.argmax(axis=0).tolist(), ones.tolist(), strict=True)
    return [names[first] if count else "" for first, count in firsts], None


def _mostly_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_no_number(cell)]
    return 2 * sum(bool(re.search(r"^\W*\d", cell)) for cell in filled) > len(filled)


def _classes_or_fractions(
    cells: list[str], rows: Rows, may_be_targets: bool
) -> tuple[list[str] | None, list[str] | None]:
    """The cells as classes or, if they are numbers with fractions, as targets."""
    filled = {cell for cell in set(cells) if not is_no_number(cell)}
    marked = {cell for cell in filled if not cell.lstrip("+-").isdecimal()}
    if not marked or not all(map(_NUMBER.fullmatch, filled)):
        return cells, None
    if all(map(_ZERO_DECIMALS.fullmatch, marked)):
        doubtful = {cell for cell in marked if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", cell)}
        if not doubtful:
            return [re.sub(r"[.,]0+$", "", cell) for cell in cells], None
        if doubtful == marked != filled:
            row = next(row for row, cell in enumerate(cells) if cell in doubtful)
            raise UserError(
                f"{rows.table}, line {rows.lines[row]}: the label {cells[row]} may be a fraction "
                "or thousands. Save the column without thousands separators and decimals."
            )
    elif not may_be_targets:
        return cells, None
    numbers = parse_numbers(cells, rows.delimiter, rows.table, rows.lines)
    if np.nan_to_num(numbers % 1).any():
        return None, cells
    whole = zip(cells, numbers.tolist(), strict=True)
    return [str(int(number)) if cell in marked else cell for cell, number in whole], None


def read_listing(
    path: Path, settings: DatasetSettings, suffixes: tuple[str, ...] = IMAGE_SUFFIXES
) -> Manifest:
    """Reads a CSV, TSV, JSON Lines or plain list of images."""
    root = Path(settings.root).expanduser() if settings.root else path.parent
    text, bands = read_text(path, settings.encoding), dict[str, list[str]]()

    def with_wholes(files: list[str]) -> list[str]:
        """An id may name an image that is a file for each band."""
        sets = (
            band_sets([f for f in files if f.lower().endswith(suffixes)]) if settings.infer else {}
        )
        bands.update(sets)
        return [*files, *sets]

    def list_folder(folder: str) -> list[str]:
        try:
            files = with_wholes([folder + file for file in os.listdir(os.path.join(root, folder))])
        except (OSError, ValueError):  # any cell is tried as a path
            return []
        return [file.removeprefix(folder) for file in files if file.startswith(folder)]

    def list_all() -> list[str]:
        # The root of a second source is the first one's, where other files may have these names.
        cells = first_cells(text) if settings.is_unlabeled_source else ()
        is_beside = any(os.path.isfile(path.parent / cell) for cell in cells)
        if not settings.infer or not root.is_dir() or is_beside:
            return []
        files = [file for file in list_files(root) if file.lower().endswith(suffixes)]
        copies = second_copies(files, lambda name: open_regular(root / name))
        return with_wholes([file for file in files if file not in copies])

    finder = Finder(
        lambda name: os.path.isfile(os.path.join(root, name)), list_folder, list_all, suffixes
    )
    rows = read_rows(text, str(path), finder, settings)
    if rows is None or not rows.names:
        raise UserError(
            f"{path} lists no images in {root}. Each row needs a file's path or id. "
            "Set dataset.root to the folder that they start from."
        )
    named = [name for name in rows.names if name in bands and not (root / name).exists()]
    files = [file for name in named for file in bands[name]] or rows.names
    sets = joined_bands(files, lambda name: open_regular(root / name)) if settings.infer else {}
    if named:
        sets = {name: bands[name] for name in named}
    elif sets:
        rows = _one_row_each(rows, sets)
    manifest = annotate(manifest_of_files(root, rows.names, sets), rows, settings)
    if settings.infer and settings.layout != "classes" and not manifest.splits:
        manifest.splits = splits_of_paths(rows.names)
        test = path.with_name(re.sub("train(ing|_?val)?", "test", path.name))
        if not manifest.splits and settings.test_size and test != path and test.is_file():
            notice(f"{test} is not read. To test on it, give the data set's folder as --data")
    return manifest


def _one_row_each(rows: Rows, sets: dict[str, list[str]]) -> Rows:
    """Joins the rows of an image's band files, which must agree on its label and split."""
    wholes = {file: name for name, files in sets.items() for file in files}
    firsts: dict[str, int] = {}
    for row, name in enumerate(rows.names):
        first = firsts.setdefault(wholes.get(name, name), row)
        if any(cells[row] != cells[first] for cells in rows.by_role.values()):
            raise UserError(
                f"{rows.table}, lines {rows.lines[first]} and {rows.lines[row]} disagree about the "
                "bands of one image. If each is an image of its own, set dataset.infer=false."
            )
    kept = list(firsts.values())
    by_role, spare = (
        {title: [cells[row] for row in kept] for title, cells in columns.items()}
        for columns in (rows.by_role, rows.spare)
    )
    lines = [rows.lines[row] for row in kept]
    return rows._replace(names=list(firsts), by_role=by_role, spare=spare, lines=lines)
